"""A graph builder that picks at random among equal ways to write the same thing."""

import numpy as np
from onnx import numpy_helper

from tests.support.graphs import Graph


class Speller(Graph):
    """Each block takes and returns hidden states of shape [batch, length, width]."""

    def __init__(self, random):
        self.random = random
        dtype = self.pick(*[np.float32] * 6, np.float16, np.float64)
        super().__init__(random.randint(11, 26), dtype, random.randint(0, 1000))
        self.batch, self.length = self.pick("B", "B", 1, 2), self.pick("S", "S", "S", 1, 4)
        self.width = self.pick(8, 8, 4, 16)
        self._constant_nodes = self.chance(0.2)
        self._padding = None
        self.precision = self.dtype.name
        self.depth = 0  # of the block that is being built, inside others

    @property
    def shape(self):
        return self.batch, self.length, self.width

    @property
    def is_double(self):
        """onnxruntime has few float64 kernels."""
        return self.dtype == np.float64

    @property
    def padding(self):
        self._padding = self._padding or self.mask(self.batch, self.length)
        return self._padding

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.randint(0, 99) >= 100 * (1 - probability)

    def either(self, *builds):
        return self.pick(*builds)()

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def near(self, right, *wrong):
        """Now and then, a near miss."""
        return self.pick(*wrong) if self.chance(0.06) else right

    def const(self, data, dtype=None):
        value = super().const(data, dtype)
        if not self._constant_nodes:
            return value
        array = numpy_helper.to_array(self.initializers.pop())
        return self.Constant(value=numpy_helper.from_array(array))

    def number(self, number):
        number = self.near(float(number), number * 1.02, -float(number))
        return self.const(np.full(self.pick((), (), (), (1,), (1, 1, 1)), number))

    def _associated(self, op, terms):
        terms = self.shuffled(terms)
        while len(terms) > 1:
            index = self.random.randint(0, len(terms) - 2)
            terms[index : index + 2] = [self.op(op, *terms[index : index + 2])]
        return terms[0]

    def times(self, *factors):
        return self._associated("Mul", factors)

    def plus(self, *terms):
        return self.Sum(*terms) if self.chance(0.1) else self._associated("Add", terms)

    def minus(self, a, b):
        return self.plus(a, -b) if self.chance(0.15) else a - b

    def scaled(self, x, factor):
        return self.either(
            lambda: self.times(x, self.number(factor)), lambda: x / self.number(1 / factor)
        )

    def square(self, x):
        return self.either(lambda: x * x, lambda: x**2.0)

    def over_root(self, x, radicand):
        return self.either(
            lambda: x / self.Sqrt(radicand),
            lambda: self.times(x, self.inverse_root(radicand)),
        )

    def inverse_root(self, x):
        return self.either(
            lambda: self.Reciprocal(self.Sqrt(x)), lambda: 1.0 / self.Sqrt(x), lambda: x**-0.5
        )

    def dim(self, x, axis):
        """The size of the batch or length axis of hidden states: a number where it is fixed."""
        size = self.shape[axis]
        return size if isinstance(size, int) and self.chance(0.6) else self.size(x, axis)

    def dense(self, x, rows, columns):
        y = x @ self.weight(rows, columns, spread=rows**-0.5)
        return self.plus(y, self.weight(columns)) if self.chance(0.6) else y
