// The primitive Suppress. %space has two halves of %n. The first holds the rows, and the corners
// of a group's kept boxes move to its front. The second gets a row of 1s or 0s for each.
func.func private @suppress(%space: memref<?xf32>, %n: index) -> index
    attributes {llvm.linkage = #llvm.linkage<internal>} {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %c4 = arith.constant 4 : index
  %c5 = arith.constant 5 : index
  %row = arith.constant 6 : index
  %false = arith.constant false
  %zero = arith.constant 0.0 : f32
  %one = arith.constant 1.0 : f32
  %zeros = arith.constant dense<0.0> : vector<2xf32>
  %done:2 = scf.for %at = %c0 to %n step %row
      iter_args(%end_before = %c0, %room_before = %zero) -> (index, f32) {
    %high_at = arith.addi %at, %c2 : index
    %limit_at = arith.addi %at, %c4 : index
    %quota_at = arith.addi %at, %c5 : index
    %low = vector.load %space[%at] : memref<?xf32>, vector<2xf32>
    %high = vector.load %space[%high_at] : memref<?xf32>, vector<2xf32>
    %limit = memref.load %space[%limit_at] : memref<?xf32>
    %quota = memref.load %space[%quota_at] : memref<?xf32>
    %sides = arith.subf %high, %low : vector<2xf32>
    %area = vector.reduction <mul>, %sides : vector<2xf32> into f32

    %starts = arith.cmpf oge, %quota, %zero : f32
    %end = arith.select %starts, %c0, %end_before : index
    %room = arith.select %starts, %quota, %room_before : f32
    %has_room = arith.cmpf oge, %room, %one : f32
    %last = arith.select %has_room, %end, %c0 : index
    %covered = scf.for %k = %c0 to %last step %c4 iter_args(%so_far = %false) -> i1 {
      %k_high = arith.addi %k, %c2 : index
      %other_low = vector.load %space[%k] : memref<?xf32>, vector<2xf32>
      %other_high = vector.load %space[%k_high] : memref<?xf32>, vector<2xf32>
      %other_sides = arith.subf %other_high, %other_low : vector<2xf32>
      %other_area = vector.reduction <mul>, %other_sides : vector<2xf32> into f32
      %from = arith.maximumf %low, %other_low : vector<2xf32>
      %to = arith.minimumf %high, %other_high : vector<2xf32>
      %across = arith.subf %to, %from : vector<2xf32>
      %shared_sides = arith.maximumf %across, %zeros : vector<2xf32>
      %shared = vector.reduction <mul>, %shared_sides : vector<2xf32> into f32
      %both = arith.addf %other_area, %area : f32
      %union = arith.subf %both, %shared : f32
      %overlap = arith.divf %shared, %union : f32
      %meets = arith.cmpf ogt, %shared, %zero : f32
      %too_much = arith.cmpf ogt, %overlap, %limit : f32
      %covers = arith.andi %meets, %too_much : i1
      %any = arith.ori %so_far, %covers : i1
      scf.yield %any : i1
    }

    // The corners go to the end of the list either way, and stay only if it grows.
    %end_high = arith.addi %end, %c2 : index
    vector.store %low, %space[%end] : memref<?xf32>, vector<2xf32>
    vector.store %high, %space[%end_high] : memref<?xf32>, vector<2xf32>
    %keeps = arith.select %covered, %false, %has_room : i1
    %flag = arith.select %keeps, %one, %zero : f32
    %flags = vector.broadcast %flag : f32 to vector<6xf32>
    %flags_at = arith.addi %n, %at : index
    vector.store %flags, %space[%flags_at] : memref<?xf32>, vector<6xf32>
    %growth = arith.select %keeps, %c4, %c0 : index
    %end_after = arith.addi %end, %growth : index
    %room_after = arith.subf %room, %flag : f32
    scf.yield %end_after, %room_after : index, f32
  }
  return %n : index
}
