// A product: panel by panel, `rows` rows at a time, with the whole sum in registers.
// Its loops are three of depth, then panels, rows and the columns of a panel.
transform.named_sequence @product(%function: !op {transform.readonly},
    %rows: !size {transform.readonly}, %unroll: !size {transform.readonly},
    %vectors: !size {transform.readonly}, %registers: !size {transform.readonly}) {
  transform.include @fits failures(propagate) (%rows, %vectors, %registers)
      : (!size, !size, !size) -> ()
  %product = transform.structured.match ops{["linalg.contract"]} in %function : (!op) -> !op
  %tile, %panels, %down = transform.structured.fuse %product tile_sizes [0, 0, 0, 1, %rows]
      : (!op, !size) -> (!op, !op, !op)
  transform.include @peel failures(propagate) (%down) : (!op) -> ()
  transform.include @in_registers failures(propagate) (%function, %unroll) : (!op, !size) -> ()
  transform.yield
}

// The other way round, for a shallow b: a tile's rows stay in the first-level cache, while all the
// panels pass by.
transform.named_sequence @row_by_row_product(%function: !op {transform.readonly},
    %rows: !size {transform.readonly}, %unroll: !size {transform.readonly},
    %vectors: !size {transform.readonly}, %registers: !size {transform.readonly}) {
  transform.include @fits failures(propagate) (%rows, %vectors, %registers)
      : (!size, !size, !size) -> ()
  %product = transform.structured.match ops{["linalg.contract"]} in %function : (!op) -> !op
  %tile, %down, %panels = transform.structured.fuse %product tile_sizes [0, 0, 0, 1, %rows]
      interchange [0, 1, 2, 4, 3] : (!op, !size) -> (!op, !op, !op)
  transform.include @peel failures(propagate) (%down) : (!op) -> ()
  transform.include @in_registers failures(propagate) (%function, %unroll) : (!op, !size) -> ()
  transform.yield
}

// Run each tile along the depth, `unroll` steps at a time.
transform.named_sequence @in_registers(%function: !op {transform.readonly},
    %unroll: !size {transform.readonly}) {
  transform.annotate %function "unroll" = %unroll : !op, !size
  transform.include @tidy failures(propagate) (%function) : (!op) -> ()
  // Only a contraction with one loop of depth becomes outer products, so peel off the other two.
  %tiles = transform.structured.match ops{["linalg.contract"]} in %function : (!op) -> !op
  %slab, %outer:2 = transform.structured.tile_using_for %tiles tile_sizes [1, 1]
      : (!op) -> (!op, !op, !op)
  %named = transform.structured.match interface{LinalgOp} in %function : (!op) -> !op
  %general = transform.structured.generalize %named : (!op) -> !op
  transform.include @drop_unit_loops failures(propagate) (%function) : (!op) -> ()
  %generics = transform.structured.match ops{["linalg.generic"]} in %function : (!op) -> !op
  %plain = transform.foreach %generics : !op -> !op {
  ^bb0(%each: !op):
    %products = transform.structured.match ops{["arith.mulf", "arith.muli"]} in %each : (!op) -> !op
    %owner = transform.get_parent_op %products : (!op) -> !op
    transform.yield %owner : !op
  }
  %step, %depth = transform.structured.tile_using_for %plain tile_sizes [1] : (!op) -> (!op, !op)
  transform.include @vectorize failures(propagate) (%function) : (!op) -> ()
  transform.yield
}

// The same, `band` steps of depth at a time, so that a large b is read along its rows.
transform.named_sequence @banded_product(%function: !op {transform.readonly},
    %rows: !size {transform.readonly}, %unroll: !size {transform.readonly},
    %band: !size {transform.readonly},
    %vectors: !size {transform.readonly}, %registers: !size {transform.readonly}) {
  %fill = transform.structured.match ops{["linalg.fill"]} in %function : (!op) -> !op
  %filled, %filling:2 = transform.structured.tile_using_for %fill tile_sizes [1, 1]
      : (!op) -> (!op, !op, !op)
  %product = transform.structured.match ops{["linalg.contract"]} in %function : (!op) -> !op
  %part, %bands = transform.structured.tile_using_for %product tile_sizes [0, 0, %band]
      : (!op, !size) -> (!op, !op)
  transform.include @peel failures(propagate) (%bands) : (!op) -> ()
  transform.include @tidy failures(propagate) (%function) : (!op) -> ()
  transform.include @product failures(propagate) (%function, %rows, %unroll, %vectors, %registers)
      : (!op, !size, !size, !size, !size) -> ()
  transform.yield
}

// Each row of a tile takes `vectors` registers for its sums, and so does the line of b.
transform.named_sequence @fits(%rows: !size {transform.readonly},
    %vectors: !size {transform.readonly}, %registers: !size {transform.readonly}) {
  transform.smt.constrain_params(%rows, %vectors, %registers) : (!size, !size, !size) -> () {
  ^bb0(%tall: !smt.int, %wide: !smt.int, %free: !smt.int):
    %sums = smt.int.mul %tall, %wide
    %needed = smt.int.add %sums, %wide
    %enough = smt.int.cmp le %needed, %free
    smt.assert %enough
  }
  transform.yield
}
