// A product or a convolution, with its epilogue. The tile of each block shapes the payload.
transform.named_sequence @__transform_main(%root: !op {transform.consumed}) {
  %rows = transform.tune.knob<"tile_rows"> options = [16, 32, 64, 128] -> !size
  %columns = transform.tune.knob<"tile_columns"> options = [16, 32, 64, 128] -> !size
  %unroll = transform.tune.knob<"unroll"> options = [1, 4, 8, 16] -> !size

  // The core and the element type say which sides fill its threads, and still fit its registers
  // and its shared memory.
  %least = transform.tune.knob<"least_side"> options = "given" -> !size
  %most = transform.tune.knob<"most_side"> options = "given" -> !size
  transform.smt.constrain_params(%rows, %columns, %least, %most)
      : (!size, !size, !size, !size) -> () {
  ^bb0(%tall: !smt.int, %wide: !smt.int, %low: !smt.int, %high: !smt.int):
    %taller = smt.int.cmp ge %tall, %wide
    %longer = smt.ite %taller, %tall, %wide : !smt.int
    %shorter = smt.ite %taller, %wide, %tall : !smt.int
    %fits = smt.int.cmp le %longer, %high
    %fills = smt.int.cmp ge %shorter, %low
    smt.assert %fits
    smt.assert %fills
  }
  %function = transform.include @launch failures(propagate) (%root) : (!op) -> !op

  // A thread's sums grow by one step of the depth at a time, in outer products of up to 4 x 4.
  // Tensor cores leave no such op.
  %products = transform.structured.match attributes {product} in %function : (!op) -> !op
  transform.foreach %products : !op {
  ^bb0(%product: !op):
    %step, %depth = transform.structured.tile_using_for %product tile_sizes [1]
        : (!op) -> (!op, !op)
    transform.annotate %depth "unroll" = %unroll : !op, !size
    %outer, %runs:2 = transform.structured.tile_using_for %step tile_sizes [0, 1, 0, 1]
        : (!op) -> (!op, !op, !op)
    transform.apply_patterns to %depth {
      transform.apply_patterns.linalg.fold_unit_extent_dims_via_slices
    } : !op
  }
  transform.include @vectorize failures(propagate) (%function) : (!op) -> ()
  transform.yield
}
