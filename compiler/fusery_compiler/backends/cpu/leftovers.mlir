// What a user's script may have left undone, and the rest of the lowering does not expect.
!op = !transform.any_op
!pack = !transform.op<"linalg.pack">
!unpack = !transform.op<"linalg.unpack">

module attributes {transform.with_named_sequence} {
  transform.named_sequence @tensors(%root: !op {transform.readonly}) {
    %packs = transform.structured.match ops{["linalg.pack"]} in %root : (!op) -> !pack
    transform.foreach %packs : !pack {
    ^bb0(%each: !pack):
      %parts:3 = transform.structured.lower_pack %each : (!pack) -> (!transform.op<"tensor.pad">,
          !transform.op<"tensor.expand_shape">, !transform.op<"linalg.transpose">)
    }
    %unpacks = transform.structured.match ops{["linalg.unpack"]} in %root : (!op) -> !unpack
    transform.foreach %unpacks : !unpack {
    ^bb0(%each: !unpack):
      %parts:4 = transform.structured.lower_unpack %each : (!unpack) -> (
          !transform.op<"tensor.empty">, !transform.op<"linalg.transpose">,
          !transform.op<"tensor.collapse_shape">, !transform.op<"tensor.extract_slice">)
    }
    %functions = transform.structured.match ops{["func.func"]} in %root : (!op) -> !op
    transform.apply_patterns to %functions {
      transform.apply_patterns.canonicalization
      transform.apply_patterns.linalg.decompose_pad
      transform.apply_patterns.tensor.fold_tensor_empty
      transform.apply_patterns.vector.lower_masked_transfers
      // A vectorised product is a sum over a broadcast, until it is seen as a contraction.
      transform.apply_patterns.vector.transfer_permutation_patterns
      transform.apply_patterns.vector.reduction_to_contract
    } {apply_cse} : !op
    transform.yield
  }

  transform.named_sequence @vectors(%root: !op {transform.readonly}) {
    %functions = transform.structured.match ops{["func.func"]} in %root : (!op) -> !op
    transform.apply_patterns to %functions {
      transform.apply_patterns.vector.lower_contraction lowering_strategy = outerproduct
      transform.apply_patterns.vector.lower_outerproduct
      transform.apply_patterns.vector.transfer_permutation_patterns
      transform.apply_patterns.vector.lower_multi_reduction lowering_strategy = innerreduction
    } : !op
    transform.yield
  }
}
