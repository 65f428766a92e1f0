// A stable bottom-up merge sort. %space has two halves of 2n: n keys, then n indices. The first
// is filled on entry, and each round merges one half into the other. Returns where the sorted
// indices start.
func.func private @merge_sort(%space: memref<?xi64>, %n: index) -> index
    attributes {llvm.linkage = #llvm.linkage<internal>} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %half = arith.addi %n, %n : index
  %last = arith.subi %n, %c1 : index
  %done:2 = scf.while (%run = %c1, %from = %c0) : (index, index) -> (index, index) {
    %more = arith.cmpi ult, %run, %n : index
    scf.condition(%more) %run, %from : index, index
  } do {
  ^bb0(%run: index, %from: index):
    %to = arith.subi %half, %from : index
    %pair = arith.addi %run, %run : index
    scf.for %begin = %c0 to %n step %pair {
      %after_left = arith.addi %begin, %run : index
      %after_right = arith.addi %begin, %pair : index
      %middle = arith.minui %after_left, %n : index
      %end = arith.minui %after_right, %n : index
      %ends:2 = scf.for %k = %begin to %end step %c1
          iter_args(%i = %begin, %j = %middle) -> (index, index) {
        %i_inside = arith.minui %i, %last : index
        %j_inside = arith.minui %j, %last : index
        %left_at = arith.addi %from, %i_inside : index
        %right_at = arith.addi %from, %j_inside : index
        %left = memref.load %space[%left_at] : memref<?xi64>
        %right = memref.load %space[%right_at] : memref<?xi64>
        %in_order = arith.cmpi sle, %left, %right : i64
        %has_left = arith.cmpi ult, %i, %middle : index
        %no_right = arith.cmpi uge, %j, %end : index
        %left_wins = arith.ori %in_order, %no_right : i1
        %take_left = arith.andi %has_left, %left_wins : i1

        %key = arith.select %take_left, %left, %right : i64
        %key_from = arith.select %take_left, %left_at, %right_at : index
        %index_from = arith.addi %key_from, %n : index
        %index = memref.load %space[%index_from] : memref<?xi64>
        %key_to = arith.addi %to, %k : index
        %index_to = arith.addi %key_to, %n : index
        memref.store %key, %space[%key_to] : memref<?xi64>
        memref.store %index, %space[%index_to] : memref<?xi64>

        %left_step = arith.index_castui %take_left : i1 to index
        %right_step = arith.subi %c1, %left_step : index
        %next_i = arith.addi %i, %left_step : index
        %next_j = arith.addi %j, %right_step : index
        scf.yield %next_i, %next_j : index, index
      }
    }
    scf.yield %pair, %to : index, index
  }
  %indices = arith.addi %done#1, %n : index
  return %indices : index
}
