// A reduction along the vectors: 32 partial results, combined at the end.
transform.named_sequence @row(%function: !op {transform.readonly}) {
  %both = transform.structured.match ops{["linalg.generic"]} in %function : (!op) -> !op
  %terms, %reduction = transform.split_handle %both : (!op) -> (!op, !op)
  %fill, %step, %combine, %loop = transform.structured.tile_reduction_using_for %reduction
      by tile_sizes = [1, 32] : (!op) -> (!op, !op, !op, !op)
  transform.include @finish_row failures(propagate) (%function, %terms, %step) : (!op, !op, !op) -> ()
  transform.yield
}

// The same with 64, since this tiling takes no parameter.
transform.named_sequence @wide_row(%function: !op {transform.readonly}) {
  %both = transform.structured.match ops{["linalg.generic"]} in %function : (!op) -> !op
  %terms, %reduction = transform.split_handle %both : (!op) -> (!op, !op)
  %fill, %step, %combine, %loop = transform.structured.tile_reduction_using_for %reduction
      by tile_sizes = [1, 64] : (!op) -> (!op, !op, !op, !op)
  transform.include @finish_row failures(propagate) (%function, %terms, %step) : (!op, !op, !op) -> ()
  transform.yield
}

transform.named_sequence @finish_row(%function: !op {transform.readonly},
    %terms: !op {transform.consumed}, %step: !op {transform.readonly}) {
  %loops = transform.get_parent_op %step {op_name = "scf.for"} : (!op) -> !op
  %fused, %along = transform.structured.fuse_into_containing_op %terms into %loops
      : (!op, !op) -> (!op, !op)
  transform.include @peel failures(propagate) (%along) : (!op) -> ()
  transform.include @vectorize failures(propagate) (%function) : (!op) -> ()
  transform.yield
}
