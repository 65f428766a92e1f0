// A map along one contiguous axis, `width` elements at a time.
transform.named_sequence @line(%function: !op {transform.readonly}, %width: !size {transform.readonly}) {
  %map = transform.structured.match ops{["linalg.generic"]} in %function : (!op) -> !op
  %tile, %loop = transform.structured.tile_using_for %map tile_sizes [%width]
      : (!op, !size) -> (!op, !op)
  transform.include @peel failures(propagate) (%loop) : (!op) -> ()
  transform.include @vectorize failures(propagate) (%function) : (!op) -> ()
  transform.yield
}
