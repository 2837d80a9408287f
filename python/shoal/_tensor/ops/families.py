"""The families of operators that treat each index of their other dimensions alike, as tables.

An operand's *core* dimensions are those that the operator works on, which must be whole. The others
are a batch: they broadcast against each other, and may be sharded.
"""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal._plans import current_policy
from shoal._tensor.calls import RULES, Call, Function, covers
from shoal._tensor.local_call import LocalCall

# The next three tables say how many trailing dimensions are core in each argument. -n means all but
# the first n, and a tensor that is not listed is all core. Each result begins with the batch.
_BATCHED = {
    (0,): "bucketize conj conj_physical frexp imag isin real view_as_real",
    (1,): """adaptive_avg_pool1d adaptive_max_pool1d adaptive_max_pool1d_with_indices avg_pool1d
        max_pool1d max_pool1d_with_indices linalg_vander stft view_as_complex""",
    (2,): """adaptive_avg_pool2d adaptive_max_pool2d adaptive_max_pool2d_with_indices avg_pool2d
        max_pool2d max_pool2d_with_indices lp_pool2d fold istft _upsample_bilinear2d_aa""",
    (3,): """adaptive_avg_pool3d adaptive_max_pool3d adaptive_max_pool3d_with_indices avg_pool3d
        max_pool3d max_pool3d_with_indices pixel_shuffle pixel_unshuffle""",
    (-1,): "channel_shuffle local_response_norm",
    (-2,): "interpolate",
    (1, 1): "bilinear max_unpool1d pairwise_distance",
    (2, 2): "max_unpool2d",
    (3, 3): "max_unpool3d",
    (2, 2, 0, 0, 0, 0, 0, 2): "max_pool2d_with_indices_backward",
    (-1, -1): "grid_sample grid_sampler grid_sampler_2d grid_sampler_3d",
}
_MATRICES = {
    (2,): """cholesky cholesky_inverse det geqrf inverse logdet lu matrix_exp matrix_power pinverse
        qr slogdet svd linalg_cholesky linalg_cholesky_ex linalg_cond linalg_det linalg_eig
        linalg_eigh linalg_eigvals linalg_eigvalsh linalg_inv linalg_inv_ex linalg_ldl_factor
        linalg_ldl_factor_ex linalg_lu linalg_lu_factor linalg_lu_factor_ex linalg_matrix_exp
        linalg_matrix_power linalg_matrix_sqrth linalg_polar linalg_qr linalg_slogdet linalg_svd
        linalg_svdvals""",
    (2, 0, 0): "linalg_matrix_rank linalg_pinv",
    (2, 1): "linalg_householder_product lu_unpack orgqr",
    (2, 2): "cholesky_solve linalg_solve_triangular triangular_solve",
    (2, 1, 2): "linalg_ldl_solve linalg_lu_solve ormqr",
    (2, 2, 1): "lu_solve",
}
_RANDOM = {
    (0, 0): """alpha_dropout bernoulli binomial cauchy exponential geometric log_normal normal
        poisson random rrelu""",
    (-1,): "dropout1d dropout2d dropout3d feature_alpha_dropout",
}
# The arguments that name the core dimensions, which the results keep in their places.
_ALONG = {
    "dim": """cummax cummin cumprod diff glu linalg_cross logcumsumexp slice_scatter take_along_dim
        _safe_softmax _softmax_backward_data fft_fftshift fft_ifftshift""",
    "dims": "rot90",
}
# The same for results that lose them, unless `keepdim` is set. torch tags more such operators.
_REDUCING = {
    "dim": """cosine_similarity hash_tensor kthvalue linalg_vecdot median mode nanmedian
        nuclear_norm""",
    "dim1 dim2": "diagonal linalg_diagonal",
}
_TRANSFORMS = "fft ifft rfft irfft hfft ihfft"


def _terms(tensors: Sequence[Tensor], cores: Sequence[Collection[int]]) -> tuple[str, list[str]]:
    """The inputs of a rule, and the names of the batch's dimensions."""
    batches = [
        [dim for dim in reversed(range(each.ndim)) if dim not in core]
        for each, core in zip(tensors, cores, strict=True)
    ]
    pairs = list(zip(tensors, batches, strict=True))
    long = {back for x, dims in pairs for back, dim in enumerate(dims) if x.shape[dim] != 1}
    terms = []
    for number, (tensor, dims) in enumerate(pairs):
        names = [f"c{number}_{dim}" for dim in range(tensor.ndim)]
        for back, dim in enumerate(dims):
            names[dim] = "1" if tensor.shape[dim] == 1 and back in long else f"b{back}"
        terms.append(" ".join(names))
    return ", ".join(terms), [f"b{back}" for back in reversed(range(max(map(len, batches))))]


def run_batched(
    call: Call, cores: Sequence[Collection[int]], kept: Sequence[int] = (), **options: Any
) -> Any:
    """The results have the batch's dimensions, and others in the places `kept` and after them."""
    inputs, names = _terms(call.tensors, cores)
    has_lists = any(
        isinstance(x, list | tuple) and any(isinstance(each, Tensor) for each in x)
        for x in call.values.values()
    )
    if not names or has_lists:
        return NotImplemented
    for dim in sorted(kept):
        names.insert(dim, "1")
    return LocalCall(call, {"rule": f"{inputs} -> {' '.join(names)}"}, **options).run()


def trailing(counts: Sequence[int], call: Call, **options: Any) -> Any:
    cores = []
    for position, value in enumerate(call.values.values()):
        if isinstance(value, Tensor):
            count = counts[position] if position < len(counts) else value.ndim
            if abs(count) > value.ndim:
                return NotImplemented
            cores.append(range(-count if count < 0 else value.ndim - count, value.ndim))
    return run_batched(call, cores, **options)


def common_shape(tensors: Sequence[Tensor]) -> torch.Size:
    """The shape to which they broadcast."""
    return torch.broadcast_tensors(*(torch.empty(x.shape, device="meta") for x in tensors))[0].shape


def wrapped_dims(given: Any, ndim: int) -> list[int] | None:
    """All dimensions if `given` names none, and None if torch is to refuse it."""
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    dims = [operator.index(each) for each in listed] or list(range(ndim))
    found = sorted({each % ndim for each in dims if -ndim <= each < ndim})
    return found if len(found) == len(dims) else None


def along(call: Call, given: Any, keeps: bool = True, **options: Any) -> Any:
    """`given` counts the dimensions of the shape to which the operands broadcast."""
    ndim = max(each.ndim for each in call.tensors)
    if (dims := wrapped_dims(given, ndim)) is None:
        return NotImplemented
    cores = [[dim - ndim + each.ndim for dim in dims] for each in call.tensors]
    return run_batched(call, cores, dims if keeps else (), **options)


def reducing(call: Call, parameters: str = "dim") -> Any:
    given = [call[name] for name in parameters.split()]
    return along(call, given if len(given) > 1 else given[0], bool(call["keepdim"]))


def _along_parameter(name: str, call: Call) -> Any:
    return along(call, call[name])


def _regular_matrices(part: Tensor, shape: list[int]) -> Tensor:
    """They are positive definite with distinct eigenvalues, and one is a valid pivot."""
    if len(shape) < 2 or not (part.is_floating_point() or part.is_complex()):
        return part.new_ones(shape)
    rows, columns = (torch.arange(1, 1 + each, device=part.device) for each in shape[-2:])
    return ((rows[:, None] == columns) * columns).to(part.dtype).expand(shape)


def _matrices(counts: Sequence[int], call: Call) -> Any:
    return trailing(counts, call, filler=_regular_matrices, reorders=True)


def _random(counts: Sequence[int], call: Call) -> Any:
    if call["generator"] is not None:
        return NotImplemented
    return trailing(counts, call, is_random=False not in (call["training"], call["train"]))


def _transform(call: Call) -> Any:
    last = call["s"] and list(range(-len(call["s"]), 0))
    return along(call, last if call["dim"] is None else call["dim"], reorders=True)


def _register(table: dict[Any, str], rule: Function) -> None:
    for key, names in table.items():
        covers(names, in_place=True)(functools.partial(rule, key))


_register(_BATCHED, trailing)
_register(_MATRICES, _matrices)
_register(_RANDOM, _random)
_register(_ALONG, _along_parameter)
for _parameter, _names in _REDUCING.items():
    covers(_names)(functools.partial(reducing, parameters=_parameter))
for _name in _TRANSFORMS.split():
    covers(f"fft_{_name} fft_{_name}2 fft_{_name}n")(_transform)
RULES[torch.Tag.reduction] = reducing


@covers("multinomial")
def _multinomial(call: Call) -> Any:
    """Gathering sharded classes gives every rank the samples that one process would draw."""
    input = call["input"]
    if input.ndim and not any(input._spec.axes[:-1]) and current_policy.get() == "auto":
        return call.on(input.redistribute(input._spec.whole.layout))
    return _random((1,), call)


@covers("linalg_solve linalg_solve_ex linalg_lstsq")
def _solve(call: Call) -> Any:
    """torch tells vectors from matrices by their shapes, which local shapes must not mislead."""
    matrix, given = call.tensors
    is_vector = given.ndim == 1 or given.shape == matrix.shape[:-1]
    if not is_vector and given.ndim < matrix.ndim:
        given = given[(None,) * (matrix.ndim - given.ndim)]
        call = call.replace(**{call.operands[1]: given})
    if call.name != "linalg_solve":
        # Their other results have the batch of `matrix`, or a shape that depends on its rank.
        if call["driver"] in ("gelsd", "gelss") and matrix.shape[-2:-1] > matrix.shape[-1:]:
            return NotImplemented
        if not is_vector and given.shape[:-2] != matrix.shape[:-2]:
            return NotImplemented
    return _matrices((2, 1 if is_vector else 2), call)


@covers("quantile nanquantile")
def _quantile(call: Call) -> Any:
    input, *fractions = call.tensors
    if (dims := wrapped_dims(call["dim"], input.ndim)) is None:
        return NotImplemented
    ahead = sum(each.ndim for each in fractions)
    kept = [*range(ahead), *(ahead + dim for dim in dims if call["keepdim"])]
    return run_batched(call, [dims, *(range(each.ndim) for each in fractions)], kept)


@covers("trapezoid trapz cumulative_trapezoid")
def _trapezoid(call: Call) -> Any:
    """A vector of points lies along `dim`, wherever that is."""
    y, *points = call.tensors
    dims = wrapped_dims(call["dim"], y.ndim)
    if dims is None or any(each.ndim not in (1, y.ndim) for each in points):
        return NotImplemented
    cores = [dims, *(dims if each.ndim > 1 else [0] for each in points)]
    return run_batched(call, cores, dims if call.name.startswith("cumulative") else ())


@covers("gradient")
def _gradient(call: Call) -> Any:
    return along(call, call["dim"]) if len(call.operands) == 1 else NotImplemented


@covers("cross")
def _cross(call: Call) -> Any:
    if call["dim"] is None and 3 in (shape := call["input"].shape):
        call = call.replace(dim=shape.index(3))
    return along(call, call["dim"])


@covers("renorm", in_place=True)
def _renorm(call: Call) -> Any:
    ndim = call["input"].ndim
    if not (dims := wrapped_dims(call["dim"], ndim)):
        return NotImplemented
    return along(call, [dim for dim in range(ndim) if dim not in dims])


@covers("unfold")
def _unfold(call: Call) -> Any:
    """The method slides along one dimension, and the function of this name over images."""
    return trailing((3,), call) if "kernel_size" in call.values else along(call, call["dimension"])


@covers("select_scatter diagonal_scatter")
def _scatter_into_view(call: Call) -> Any:
    input, source = call.tensors
    given = [call[name] for name in ("dim", "dim1", "dim2") if name in call.values]
    if not (dims := wrapped_dims(given, input.ndim)) or source.ndim != input.ndim - 1:
        return NotImplemented
    return run_batched(call, [dims, range(input.ndim - len(dims), source.ndim)], dims)


@covers("diag_embed")
def _diag_embed(call: Call) -> Any:
    ndim = call["input"].ndim
    dims = wrapped_dims([call["dim1"], call["dim2"]], ndim + 1)
    return run_batched(call, [[ndim - 1]], dims) if dims else NotImplemented


@covers("searchsorted")
def _searchsorted(call: Call) -> Any:
    return trailing((1, int(call["sorted_sequence"].ndim > 1), 0, 0, 0, 1), call)


@covers("one_hot")
def _one_hot(call: Call) -> Any:
    """Without `num_classes`, the result's shape depends on all the values."""
    return trailing((0,), call) if call["num_classes"] > 0 else NotImplemented


@covers("polar complex isreal fill")
def _elementwise(call: Call) -> Any:
    return trailing([0] * len(call.values), call)


@covers("fractional_max_pool2d fractional_max_pool2d_with_indices")
@covers("fractional_max_pool3d fractional_max_pool3d_with_indices")
def _fractional_pool(call: Call) -> Any:
    """Covers the calls that bring their own random numbers."""
    if len(call.operands) != 2 or call.operands[1] != "_random_samples":
        return NotImplemented
    if call["input"].ndim != 2 + (count := 2 if "2d" in call.name else 3):
        return NotImplemented
    return run_batched(call, [range(2, 2 + count), [2]], filler=Tensor.new_zeros)


@covers("_scaled_dot_product_flash_attention_for_cpu")
def _attention_kernel(call: Call) -> Any:
    return NotImplemented if call["dropout_p"] else trailing([2] * len(call.values), call)


@covers("histc")
def _histc(call: Call) -> Any:
    """Without a range, the bins depend on all the values."""
    if not call["min"] < call["max"]:
        return NotImplemented
    return LocalCall(
        call, {"rule": "... -> bins; ...: sum", "bins": call["bins"]}, filler=None
    ).run()


@covers("embedding_bag")
def _embedding_bag(call: Call) -> Any:
    if call["max_norm"] or call["scale_grad_by_freq"] or call["sparse"]:
        return NotImplemented
    if call["offsets"] is not None:
        return NotImplemented
    weighted = ", b n" if call["per_sample_weights"] is not None else ""
    return LocalCall(call, {"rule": f"b n, v d{weighted} -> b d"}).run()


def _tagged_pointwise(call: Call) -> Any:
    """Some overloads of such a name are not pointwise, as the one of `max` that reduces."""
    return NotImplemented if call.name in ("max", "min", "where") else _elementwise(call)


RULES[torch.Tag.pointwise] = _tagged_pointwise
