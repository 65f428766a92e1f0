// Maps, reductions, row programs, scans, sorts and scatters. The knobs shape the payload: `team`
// threads work at each point of the grid, and each takes up to `lanes` adjacent elements at once.
transform.named_sequence @__transform_main(%root: !op {transform.consumed}) {
  %team = transform.tune.knob<"team"> options = [1, 2, 4, 8, 16, 32, 64, 128, 256] -> !size
  %lanes = transform.tune.knob<"lanes"> options = [1, 2, 4, 8] -> !size

  // With smaller teams, a block has more of them than it has shared memory for.
  %least = transform.tune.knob<"least_team"> options = "given" -> !size
  transform.smt.constrain_params(%team, %least) : (!size, !size) -> () {
  ^bb0(%chosen: !smt.int, %needed: !smt.int):
    %fits = smt.int.cmp ge %chosen, %needed
    smt.assert %fits
  }

  %function = transform.include @launch failures(propagate) (%root) : (!op) -> !op
  transform.include @vectorize failures(propagate) (%function) : (!op) -> ()
  transform.yield
}
