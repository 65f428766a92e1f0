// A product: panel by panel, `rows` rows at a time, with the whole sum in registers.
transform.named_sequence @product(%function: !op {transform.readonly}, %rows: !size {transform.readonly}) {
  %product = transform.structured.match ops{["linalg.contract"]} in %function : (!op) -> !op
  %tile, %panels, %down = transform.structured.fuse %product tile_sizes [%rows, 1]
      interchange [1, 0] : (!op, !size) -> (!op, !op, !op)
  transform.include @peel failures(propagate) (%down) : (!op) -> ()
  transform.include @tidy failures(propagate) (%function) : (!op) -> ()
  %tiles = transform.structured.match ops{["linalg.contract"]} in %function : (!op) -> !op
  %step, %depth:3 = transform.structured.tile_using_for %tiles tile_sizes [0, 0, 0, 1, 1, 1]
      : (!op) -> (!op, !op, !op, !op)
  transform.include @vectorize failures(propagate) (%function) : (!op) -> ()
  transform.yield
}
