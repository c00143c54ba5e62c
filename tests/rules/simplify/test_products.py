from tests.support.blocks import cases
from tests.support.check import check
from tests.support.graphs import Graph


@cases(
    dense=("bsh,hd->bsd", ("B", "S", 4), (4, 3)),
    heads_out=("bsh,hnd->bnsd", ("B", "S", 4), (4, 2, 3)),
    heads_in=("bsnd,ndh->bsh", ("B", "S", 2, 3), (2, 3, 4)),
    scores=("bqnd,bknd->bnkq", ("B", "S", 2, 3), ("B", "L", 2, 3)),
    ellipsis=("...ij,...jk->...ik", ("B", 2, "S", 3), ("B", 2, 3, 4)),
    stretched_batch=("bij,bjk->bik", (1, "S", 3), ("B", 3, 4)),
    stretched_on_the_right=("bij,bjk->kbi", ("B", "S", 3), (1, 3, 4)),
    dot=("i,i->", (3,), (3,)),
    row_by_row=("bi,bi->b", ("B", 3), ("B", 3)),
    capitals=("aB, BA -> Aa", ("B", 3), (3, 4)),
)
def test_einsum_becomes_matmul(case):
    (equation, a, b), g = case, Graph()
    y = g.Einsum(g.input(*a), g.input(*b), equation=equation)
    check(g, y, "einsum", {"Einsum": 0, "MatMul": 1}, disable="transposed-operands")


@cases(
    diagonal=("ii,ij->j", (3, 3), (3, 4)),
    summed_on_one_side=("ij,jk->k", (2, 3), (3, 4)),
    outer=("i,j->ij", (2,), (3,)),
    stretched_sum=("ij,jk->ik", (2, 1), (3, 4)),
)
def test_other_einsums_stay(case):
    (equation, a, b), g = case, Graph()
    check(g, g.Einsum(g.input(*a), g.input(*b), equation=equation), "einsum")


def flattened(g, product, order=(0, 1)):
    x = g.input("B", 5, 4)  # With two empty axes, the last Reshape would copy a size.
    return g.reshape(product(g, g.reshape(x, -1, 4)), *(g.size(x, axis) for axis in order), 6)


@cases(
    matmul=lambda g, x: x @ g.weight(4, 6),
    gemm=lambda g, x: g.Gemm(x, g.weight(6, 4), g.weight(6), transB=1),
)
def test_rows_are_not_flattened_for_a_product(case):
    g = Graph()
    check(g, flattened(g, case), "flattened-product", {"Reshape": 0, "Gemm": 0})


def test_rows_that_come_back_in_other_groups_stay_flat():
    g = Graph()
    check(g, flattened(g, lambda g, x: x @ g.weight(4, 6), (1, 0)), "flattened-product")
