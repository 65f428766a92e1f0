// A reduction across the vectors. It takes `depth` rows at a time, so that it reads a few long
// streams, and holds `width` results in registers meanwhile.
transform.named_sequence @columns(%function: !op {transform.readonly},
    %width: !size {transform.readonly}, %depth: !size {transform.readonly}) {
  %fill = transform.structured.match ops{["linalg.fill"]} in %function : (!op) -> !op
  %filled, %filling = transform.structured.tile_using_for %fill tile_sizes [%width]
      : (!op, !size) -> (!op, !op)
  transform.include @peel failures(propagate) (%filling) : (!op) -> ()
  %reduction = transform.structured.match ops{["linalg.generic"]} in %function : (!op) -> !op
  %tile, %bands, %across = transform.structured.tile_using_for %reduction
      tile_sizes [%width, 0, %depth] interchange = [2, 1, 0] : (!op, !size, !size) -> (!op, !op, !op)
  transform.include @peel failures(propagate) (%across) : (!op) -> ()
  transform.include @peel failures(propagate) (%bands) : (!op) -> ()
  transform.include @tidy failures(propagate) (%function) : (!op) -> ()
  %tiles = transform.structured.match ops{["linalg.generic"]} in %function : (!op) -> !op
  %step, %outer, %inner = transform.structured.tile_using_for %tiles tile_sizes [0, 1, 1]
      : (!op) -> (!op, !op, !op)
  transform.include @drop_unit_loops failures(propagate) (%function) : (!op) -> ()
  transform.include @vectorize failures(propagate) (%function) : (!op) -> ()
  transform.yield
}
