// Give each loop's last, partial step a copy of its own, so that every shape becomes static.
transform.named_sequence @peel(%loops: !op {transform.consumed}) {
  transform.foreach %loops : !op {
  ^bb0(%each: !op):
    %loop = transform.cast %each : !op to !loop
    // Peeling fails, harmlessly, where the step divides the range.
    transform.sequence %loop : !loop failures(suppress) {
    ^bb0(%this: !loop):
      %whole, %rest = transform.loop.peel %this : (!loop) -> (!op, !op)
    }
  }
  transform.yield
}

transform.named_sequence @tidy(%function: !op {transform.readonly}) {
  transform.apply_patterns to %function {
    transform.apply_patterns.canonicalization
    transform.apply_patterns.linalg.tiling_canonicalization
    transform.apply_patterns.tensor.fold_tensor_empty
  } {apply_cse} : !op
  transform.yield
}

transform.named_sequence @drop_unit_loops(%function: !op {transform.readonly}) {
  transform.apply_patterns to %function {
    transform.apply_patterns.linalg.fold_unit_extent_dims_via_slices
  } : !op
  transform.yield
}

// Turn each tile into vector operations, and keep accumulators in registers across their loops.
transform.named_sequence @vectorize(%function: !op {transform.readonly}) {
  transform.include @tidy failures(propagate) (%function) : (!op) -> ()
  %tiles = transform.structured.match interface{LinalgOp} in %function : (!op) -> !op
  transform.foreach %tiles : !op {
  ^bb0(%each: !op):
    // A tile with no loops left stays scalar: the vectoriser aborts on one that gathers.
    %rank = transform.match.structured %each : (!op) -> !size {
    ^bb0(%tile: !op):
      %loops = transform.match.structured.rank %tile : (!op) -> !size
      transform.match.structured.yield %loops : !size
    }
    %none = transform.param.constant 0 : i64 -> !size
    transform.sequence %each : !op failures(suppress) {
    ^bb0(%scope: !op):
      transform.sequence %scope : !op failures(propagate) {
      ^bb0(%tile: !op):
        transform.match.param.cmpi ne %rank, %none : !size
        transform.structured.vectorize %tile {vectorize_nd_extract} : !op
      }
    }
  }
  transform.apply_patterns to %function {
    transform.apply_patterns.vector.reduction_to_contract
    transform.apply_patterns.vector.transfer_permutation_patterns
    transform.apply_patterns.canonicalization
    transform.apply_patterns.tensor.fold_tensor_subset_ops_into_vector_transfers
  } {apply_cse} : !op
  %loops = transform.structured.match ops{["scf.for"]} in %function : (!op) -> !op
  transform.loop.hoist_loop_invariant_subsets %loops : !op
  transform.yield
}
