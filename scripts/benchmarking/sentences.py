"""English text for measuring quantization. A language model wrote it for this benchmark."""

SENTENCES = """\
The ferry leaves at dawn, but only if the wind has dropped by then.
How do I reset the password on a router that I bought second hand?
Quarterly revenue rose by eleven percent, driven mostly by subscriptions in northern Europe.
She planted tomatoes along the south wall.
A compiler may reorder two writes as long as a single thread cannot tell the difference.
The patient reported a dry cough and mild fever lasting about four days.
Best trails near Lisbon for a family with small children
Nobody expected the goalkeeper to score in the final minute of extra time.
Simmer the lentils with cumin and garlic until they fall apart, then add lemon juice.
The tenant must give thirty days of written notice before leaving the property.
Why does the moon look larger when it is close to the horizon?
My order arrived late and the box was crushed, so I would like a refund.
Glaciers carve wide valleys, while rivers cut narrow ones with steep sides.
He tuned the cello slowly, listening for the beats between the open strings.
The council voted to replace the old bridge rather than repair it again.
Thanks, that fixed it!
Interest rates were left unchanged for the third meeting in a row.
A grey heron stood motionless in the shallows, waiting for a fish to pass.
What is the difference between a virus and a bacterium?
The database slowed down after we dropped the index on the customer table.
Please bring a coat, since the evenings get cold in October.
The novel follows three sisters who inherit a failing vineyard from an uncle they never met.
Cheap flights from Toronto to Mexico City in March
Water expands as it freezes, which is why pipes burst in winter.
The defendant denied having been anywhere near the warehouse that night.
I loved the soundtrack, although the plot made very little sense.
Tighten the four bolts in a cross pattern so that the wheel sits flat.
Traders carried salt across the desert and returned with gold and cloth.
Can you move our meeting to Thursday afternoon?
Regular exercise lowers blood pressure and helps many people sleep better.
The telescope gathered light for nine hours to produce a single faint image of the galaxy.
Our cat refuses to drink from anything but the bathroom tap.
Students who miss the exam may sit it again in August without a penalty.
A prime number has no divisors other than one and itself.
Heavy rain closed two lanes of the motorway during the morning rush.
Where can I recycle old batteries and paint?
The museum has borrowed forty drawings for its spring exhibition on early printmaking.
Knead the dough for ten minutes and leave it somewhere warm to rise.
Turnout was lowest among voters under twenty-five, despite a costly campaign aimed at them.
The battery drains overnight even when the phone is in airplane mode.
Bees tell each other where flowers are by dancing inside the hive.
We regret that the position has already been filled.
After the merger, the two warehouses will share one inventory system and one delivery fleet.
Is it safe to take ibuprofen on an empty stomach?
The children built a dam of sticks and mud across the little stream.
Solar panels lose a little efficiency as they get hotter.
He apologised for the delay and promised that the report would be ready by Friday.
Good night, and see you at the station.
""".splitlines()
