// Print the 30 greedy tokens that each folder generates in transformers.js, and exit with 1 if two
// differ. Run it from a folder in which @huggingface/transformers is installed:
//     node generate.mjs FOLDER...
// For a speech model, the variable SPEECH names a WAV file: mono, 16 bits, 16 kHz.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { resolve } from "node:path";

const hf = createRequire(resolve("index.js"))("@huggingface/transformers");
hf.env.allowRemoteModels = false;

const TOKENS = 30;
const WAV_HEADER = 44;
const PROMPT = "translate English to German: The ferry leaves at dawn, but only if the wind has dropped.";

async function generate(folder) {
  const config = await hf.AutoConfig.from_pretrained(folder);
  let kind = config.is_encoder_decoder ? hf.AutoModelForSeq2SeqLM : hf.AutoModelForCausalLM;
  let feed;
  if (config.num_mel_bins) {
    kind = hf.AutoModelForSpeechSeq2Seq;
    const data = new Uint8Array(readFileSync(process.env.SPEECH).subarray(WAV_HEADER));
    const samples = Float32Array.from(new Int16Array(data.buffer), (each) => each / 2 ** 15);
    feed = await (await hf.AutoFeatureExtractor.from_pretrained(folder))(samples);
  } else {
    feed = (await hf.AutoTokenizer.from_pretrained(folder))(PROMPT);
  }
  const model = await kind.from_pretrained(folder, { dtype: "fp32" });
  const limits = { do_sample: false, min_new_tokens: TOKENS, max_new_tokens: TOKENS };
  return (await model.generate({ ...feed, ...limits })).tolist()[0].slice(-TOKENS).map(Number);
}

const results = [];
for (const folder of process.argv.slice(2)) {
  results.push(String(await generate(resolve(folder))));
  console.log(folder, results.at(-1));
}
process.exitCode = new Set(results).size > 1 ? 1 : 0;
