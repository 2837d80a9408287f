"""Random calls of every operator that has a rule. Each function yields some."""

import operator

import torch
from layouts import Case, quarters
from torch.nn import functional


def size(random):
    return random.choice([1, 2, 3, 4, 5, 6, 7])


def sizes(random, least=1, maximum=3):
    return [size(random) for _ in range(random.randint(least, maximum))]


def with_dim(random, least=1):
    shape = sizes(random, least)
    return quarters(random, *shape), random.randrange(-len(shape), len(shape))


def integers(random, below, *shape):
    return (quarters(random, *shape) * 4).long() % below


def named(op, *inputs, space=torch, reference=None, **arguments):
    """A call whose arguments `infer` takes just as torch does."""
    function = getattr(space, op)
    return Case(lambda *tensors: function(*tensors, **arguments), inputs, op, arguments, reference)


def stable_topk(k, dim, largest):
    def reference(x):
        return [each.narrow(dim, 0, k) for each in x.sort(dim=dim, descending=largest, stable=True)]

    return reference


def pointwise(random):
    def operands(low=-12):
        shape = sizes(random)
        other = [random.choice([1, each, each]) for each in shape[random.randint(0, len(shape)) :]]
        first, second = random.sample([shape, other], 2)
        return quarters(random, *first), quarters(random, *second, low=low)

    for op in ("add", "sub", "mul", "maximum", "eq"):
        yield named(op, *operands())
    yield named("div", *operands(low=1))
    yield named("div", *operands(low=1), rounding_mode="floor")
    for op in ("neg", "abs", "exp", "tanh", "relu", "clone"):
        yield named(op, operands()[0])
    yield named("gelu", operands()[0], space=functional)
    x, y = operands()
    yield Case(torch.where, [y > 0, x, y], "where")
    yield Case(lambda x: x + 1, [x], "add")
    yield Case(lambda x: 3 * x, [x], "mul")
    yield Case(lambda x: (x / 2, 2 - x, 2 / (x * x + 1), 2**x), [x])
    yield Case(lambda x: x.long(), [x], "to")
    for change in (operator.iadd, operator.imul, torch.Tensor.copy_):
        full = quarters(random, *torch.broadcast_shapes(x.shape, y.shape))
        yield Case(lambda x, y, change=change: change(x * 2, y) * 1, [full, y])


def products(random):
    batch, m, k, n = (size(random) for _ in range(4))
    left = random.choice([[k], [m, k], [batch, m, k], [batch, 1, m, k]])
    right = random.choice([[k], [k, n], [batch, k, n]])
    yield named("matmul", quarters(random, *left), quarters(random, *right))
    yield named("mm", quarters(random, m, k), quarters(random, k, n))
    yield named("bmm", quarters(random, batch, m, k), quarters(random, batch, k, n))
    x, weight, bias = quarters(random, *left), quarters(random, n, k), quarters(random, n)
    yield named("linear", x, weight, space=functional)
    yield named("linear", x, weight, bias, space=functional)
    yield named("addmm", bias, quarters(random, m, k), quarters(random, k, n), beta=2, alpha=3)
    padding = random.choice([None, -1, 0])
    index = integers(random, n, *sizes(random, 0, 2))
    yield Case(lambda w, i: functional.embedding(i, w, padding), [weight, index], "embedding")

    groups, heads = random.choice([(1, 1), (3, 3), (4, 4), (2, 4), (1, 2), (2, 6)])
    qkv = [quarters(random, batch, h, s, k) for h, s in ((heads, m), (groups, n), (groups, n))]
    attention = {"space": functional, "enable_gqa": groups != heads}
    yield named("scaled_dot_product_attention", *qkv, is_causal=m > 3, **attention)
    yield named("scaled_dot_product_attention", *qkv, quarters(random, m, n), **attention)


def shapes(random):
    factors = sizes(random, 2, 4)

    def regrouped():
        shape = [1]
        for factor in factors:
            shape += [shape.pop() * factor] if random.random() < 0.5 else [factor]
        return shape

    yield named("reshape", quarters(random, *regrouped()), shape=regrouped())
    yield named("view", quarters(random, *regrouped()), space=torch.Tensor, size=[-1, factors[-1]])
    yield named("unflatten", quarters(random, 3, factors[0] * factors[1]), dim=1, sizes=factors[:2])
    x, dim = with_dim(random, 2)
    yield named("flatten", x, start_dim=random.randrange(x.ndim))
    yield named("squeeze", x, dim=dim)
    yield named("squeeze", x)
    yield named("unsqueeze", x, dim=dim)
    wider = [2] + [size(random) if each == 1 else -1 for each in x.shape]
    yield named("expand", x, space=torch.Tensor, size=wider)
    yield named("transpose", x, dim0=dim, dim1=0)
    yield named("permute", x, dims=random.sample(range(x.ndim), x.ndim))
    yield named("t", quarters(random, *factors[:2]))
    yield named(random.choice(["tril", "triu"]), x, diagonal=1)


def pieces(random):
    x, dim = with_dim(random)
    length = x.shape[dim]
    cut = random.randint(0, length)
    yield named("split", x, split_size_or_sections=size(random), dim=dim)
    yield named("split", x, split_size_or_sections=[cut, 0, length - cut], dim=dim)
    yield named("chunk", x, chunks=size(random), dim=dim)
    yield named("narrow", x, dim=dim, start=cut, length=random.randint(0, length - cut))
    yield named("unbind", x, dim=dim)
    bounds = {
        "start": random.randint(-8, 4),
        "end": random.randint(-2, 8),
        "step": size(random) % 3 + 1,
    }
    yield Case(lambda x: x[..., slice(*bounds.values())], [x], "slice", {"dim": -1, **bounds})
    yield Case(lambda x: (x.select(dim, cut - 1), x[-1, None], x[None, 1:, ...]), [x])
    other = list(x.shape)
    other[dim] = size(random)
    y = quarters(random, *other)
    yield Case(lambda *parts: torch.cat(parts, dim), [x, y, x], "cat", {"dim": dim})
    yield Case(lambda *parts: torch.stack(parts, dim), [x, x * 2], "stack", {"dim": dim})

    def assigned(x, row):
        x = x.clone()
        x[:2], x[-1] = 7, row
        return x

    yield Case(assigned, [x, quarters(random, *x.shape[1:])])


def reductions(random):
    for op in ("sum", "mean", "amax", "amin", "logsumexp"):
        x, _ = with_dim(random)
        dims = random.sample(range(x.ndim), random.randint(1, x.ndim))
        yield named(op, x, dim=dims, keepdim=random.random() < 0.5)
    for op in ("prod", "max", "min", "argmax", "argmin"):
        x, dim = with_dim(random)
        yield named(op, x, dim=dim, keepdim=random.random() < 0.5)
    for op in ("sum", "mean", "max", "argmin"):
        yield named(op, with_dim(random)[0])
    for op in ("cumsum", "softmax", "log_softmax"):
        x, dim = with_dim(random)
        yield named(op, x, dim=dim)
    yield named("cumsum", x.long(), dim=dim)
    yield Case(lambda x: torch.linalg.vector_norm(x, dim=dim), [x])


def rankings(random):
    for convert in (torch.Tensor.double, torch.Tensor.long):
        x, dim = with_dim(random)
        arguments = {"k": random.randint(0, x.shape[dim]), "dim": dim, "largest": size(random) > 3}
        yield named("topk", convert(x), reference=stable_topk(**arguments), **arguments)
    yield named("sort", x, dim=dim, descending=True, stable=True)
    yield named("argsort", x, dim=dim, stable=True)


def norms(random):
    x, dim = with_dim(random)
    shape = x.shape[dim:]
    weight, bias = quarters(random, *shape), quarters(random, *shape)
    arguments = {"normalized_shape": shape}
    yield named("layer_norm", x, space=functional, eps=0.5, **arguments)
    for op, affine in (("layer_norm", [weight, bias]), ("rms_norm", [weight])):
        function = getattr(functional, op)
        yield Case(
            lambda x, *rest, f=function: f(x, shape, *rest, eps=0.1), [x, *affine], op, arguments
        )


def losses(random):
    for reduction in ("none", "sum", "mean"):
        shape = sizes(random)
        classes, rows = shape[min(1, len(shape) - 1)], shape[:1] + shape[2:] if shape[1:] else []
        inputs = [quarters(random, *shape), integers(random, classes + 1, *rows) - 1]
        inputs += [quarters(random, classes, low=1)] * random.randint(0, 1)
        options = {"ignore_index": -1, "label_smoothing": random.choice([0.0, 0.25])}
        case = named("cross_entropy", *inputs, space=functional, reduction=reduction, **options)
        case.constant = (2,)
        yield case
    yield Case(functional.cross_entropy, [inputs[0], quarters(random, *shape, low=0)])


FAMILIES = [pointwise, products, shapes, pieces, reductions, rankings, norms, losses]
