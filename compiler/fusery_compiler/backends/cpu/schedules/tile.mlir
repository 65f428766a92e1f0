// A product's tile is written in vectors, so all that is left is to check the choice of its height.
// Each row takes `vectors` registers for its sums, and so does the line of b.
transform.named_sequence @tile(%function: !op {transform.readonly},
    %rows: !size {transform.readonly}, %unroll: !size {transform.readonly},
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
