// RUN: %diagnose -p mpk-upgrade | filecheck %s

// CHECK: @f is marked mpk.decode, so it must take tokens, positions and slots {{.*}} its type is (tensor<?xi32>) -> ()
func.func @f(%tokens: tensor<?xi32>) attributes {mpk.decode} {
  %y = mpk.constant 1.0 : tensor<f32>
  func.return
}

// -----

// CHECK: @swapped is marked mpk.decode
func.func @swapped(%t: tensor<?xi32>, %p: tensor<?xi32>, %s: tensor<?xi32>) -> (tensor<?xi32>, tensor<?x8xf32>)
    attributes {mpk.decode} {
  %w = mpk.weight ["w"] : tensor<8x8xf32>
  %logits = mpk.gather %w, %t : tensor<?x8xf32>
  func.return %t, %logits : tensor<?xi32>, tensor<?x8xf32>
}

// -----

// CHECK: another loop calls @step already
func.func @step(%t: tensor<?xi32>, %p: tensor<?xi32>, %s: tensor<?xi32>) -> (tensor<?x8xf32>, tensor<?xi32>)
    attributes {mpk.decode} {
  %w = mpk.weight ["w"] : tensor<8x8xf32>
  %logits = mpk.gather %w, %t : tensor<?x8xf32>
  func.return %logits, %t : tensor<?x8xf32>, tensor<?xi32>
}
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %logits, %next = mpk_loop.call @step %batch : tensor<?x8xf32>, tensor<?xi32>
    mpk_loop.commit %batch, %next
  }
}

// -----

// The upgrade comes before the verifier, so it may assume nothing.
// CHECK: invalid IR: {{.*}}function_type
"func.func"() <{sym_name = "untyped"}> ({}) {mpk.decode} : () -> ()
