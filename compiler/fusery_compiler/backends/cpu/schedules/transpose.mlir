// A map that reads along one axis and writes along another, in squares that turn in registers.
transform.named_sequence @transpose(%function: !op {transform.readonly}, %side: !size {transform.readonly}) {
  %map = transform.structured.match ops{["linalg.generic"]} in %function : (!op) -> !op
  %tile, %read, %written = transform.structured.tile_using_for %map tile_sizes [%side, %side]
      : (!op, !size, !size) -> (!op, !op, !op)
  transform.include @peel failures(propagate) (%written) : (!op) -> ()
  transform.include @peel failures(propagate) (%read) : (!op) -> ()
  transform.include @vectorize failures(propagate) (%function) : (!op) -> ()
  transform.yield
}
