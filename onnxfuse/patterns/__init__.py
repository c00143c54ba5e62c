from dataclasses import dataclass, field
@dataclass
class Extensions:
    rules: tuple = ()
    shape_functions: dict = field(default_factory=dict)
    defined_ops: tuple = ()
