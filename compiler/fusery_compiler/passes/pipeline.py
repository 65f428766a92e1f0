"""The passes that every graph goes through, in order."""

from fusery.graph import Graph
from fusery.graph.control import Map
from fusery.options import Options
from fusery_compiler.autodiff import differentiate, needs_differentiating
from fusery_compiler.ir.pass_events import Observer
from fusery_compiler.passes import algebra, broadcasts, constants, indexing, movement, outer
from fusery_compiler.passes.control import has_finite_slope, with_control
from fusery_compiler.passes.float_type import compute_in
from fusery_compiler.passes.linalg import expand_linalg, has_linalg
from fusery_compiler.passes.rewriting import Pass, rewrites, run_passes
from fusery_compiler.passes.splitting import has_complex, split_complex
from fusery_compiler.passes.unrolling import has_maps_to_unroll, unroll_maps

_RULES = (
    # Known indices are checked before anything can drop them.
    indexing.gather_as_slice,
    indexing.gather_as_repeat,
    indexing.scatter_as_slice,
    indexing.scatter_as_select,
    # The rules after these two never meet an empty array.
    constants.drop_empty_results,
    constants.drop_empty_operands,
    movement.drop_identities,
    broadcasts.map_before_broadcast,
    broadcasts.move_before_broadcast,
    broadcasts.gather_before_broadcast,
    constants.find_splats,
    constants.fold_constants,
    algebra.drop_trivial_operands,
    algebra.divide_by_multiplying,
    algebra.expand_powers,
    algebra.merge_unaries,
    algebra.merge_casts,
    algebra.resolve_selects,
    movement.merge_reshapes,
    movement.merge_transposes,
    movement.merge_slices,
    movement.slice_one_part,
    movement.join_adjacent_slices,
    movement.slice_what_was_written,
    movement.drop_needless_writes,
    movement.drop_unit_axes,
    broadcasts.reduce_before_broadcast,
)
_OUTSIDE, _INSIDE = rewrites("simplify", *_RULES), rewrites("simplify", *_RULES, may_not_run=True)
simplify = with_control(_OUTSIDE, _INSIDE)
simplify_for_gradients = with_control(_OUTSIDE, _INSIDE, has_finite_slope)
fuse_outer = rewrites("fuse_outer", *_RULES, outer.move_factors, outer.select_what_is_written)


def optimize(
    graph: Graph, options: Options | None = None, observe: Observer | None = None
) -> Graph:
    """An equal graph in canonical form, with the same inputs and its gradients spelled out."""
    if has_complex(graph):
        graph = run_passes(graph, [Pass("split_complex", split_complex)], observe)
    passes = [simplify]
    if needs_differentiating(graph):
        passes = [simplify_for_gradients, Pass("differentiate", differentiate), simplify]
    if any(isinstance(node.op, Map) for node in graph.nodes):  # as of a Jacobian
        passes += [fuse_outer]
    if options and options.float_type:
        passes += [compute_in(options.float_type), simplify]
    if has_linalg(graph):
        passes += [expand_linalg, simplify]
    graph = run_passes(graph, passes, observe)
    return (
        run_passes(graph, [unroll_maps, simplify], observe) if has_maps_to_unroll(graph) else graph
    )
