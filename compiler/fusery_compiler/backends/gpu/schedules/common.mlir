// Bind the outer loop to blocks and the one within it to threads, and make a gpu.func of them.
transform.named_sequence @launch(%root: !op {transform.consumed}) -> !op {
  %host = transform.structured.match ops{["func.func"]} in %root : (!op) -> !op
  %blocks = transform.gpu.map_forall_to_blocks %host generate_gpu_launch : (!op) -> !op
  %threads = transform.gpu.map_nested_forall_to_threads %blocks block_dims = [256, 1, 1]
      sync_after_distribute = false : (!op) -> !op
  %outlined = transform.apply_registered_pass "gpu-kernel-outlining" to %root : (!op) -> !op
  %function = transform.structured.match ops{["gpu.func"]} in %outlined : (!op) -> !op
  transform.yield %function : !op
}

// Turn what each thread does at once into vector operations, whose loads and stores are wide.
transform.named_sequence @vectorize(%function: !op {transform.readonly}) {
  %pieces = transform.structured.match interface{LinalgOp} in %function : (!op) -> !op
  transform.structured.vectorize %pieces : !op
  transform.apply_patterns to %function {
    transform.apply_patterns.canonicalization
  } {apply_cse} : !op
  transform.yield
}
