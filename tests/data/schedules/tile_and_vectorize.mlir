// Tiles a matrix product by a chosen size, and may vectorise the tile.
!op = !transform.any_op
!size = !transform.param<i64>

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !op {transform.readonly}) {
    %size = transform.tune.knob<"tile_size"> options = [8, 16, 32] -> !size
    %matmul = transform.structured.match ops{["linalg.matmul"]} in %root : (!op) -> !op
    %tile, %rows, %columns = transform.structured.tile_using_for %matmul
        tile_sizes [%size, %size, 0] : (!op, !size, !size) -> (!op, !op, !op)
    transform.tune.alternatives<"vectorize"> {
      transform.yield
    }, {
      transform.structured.vectorize %tile : !op
      transform.yield
    }
    transform.yield
  }
}
