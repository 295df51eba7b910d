// RUN: %diagnose | filecheck %s

// CHECK: mpk_loop.serve: needs an mpk_loop.phase
mpk_loop.serve {
  %pages = mpk_loop.page_table : !mpk_loop.page_table
}

// -----

// CHECK: mpk_loop.meet: {{.*}}parent{{.*}}mpk_loop.phase
mpk_loop.serve {
  mpk_loop.meet
}

// -----

// CHECK: mpk_loop.phase: must end with mpk_loop.commit
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
  }
}

// -----

// CHECK: mpk_loop.phase: cannot hold mpk.constant
mpk_loop.serve {
  mpk_loop.phase {
    %one = mpk.constant 1.0 : tensor<f32>
  }
}

// -----

// CHECK: mpk_loop.phase: holds 2 of mpk_loop.meet; give each a phase of its own
mpk_loop.serve {
  mpk_loop.phase {
    mpk_loop.meet
    mpk_loop.meet
  }
}

// -----

// CHECK: mpk_loop.call: there is no function @step with a body
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %logits, %next = mpk_loop.call @step %batch : tensor<?x8xf32>, tensor<?xi32>
    mpk_loop.commit %batch, %next
  }
}

// -----

// CHECK: mpk_loop.call: @step must take tokens, positions and slots {{.*}} its type is () -> ()
func.func @step() {
  func.return
}
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %logits, %next = mpk_loop.call @step %batch : tensor<?x8xf32>, tensor<?xi32>
    mpk_loop.commit %batch, %next
  }
}

// -----

// CHECK: mpk_loop.call: @step returns {{.*}}?x8xf32{{.*}}, not {{.*}}?x9xf32
func.func @step(%t: tensor<?xi32>, %p: tensor<?xi32>, %s: tensor<?xi32>) -> (tensor<?x8xf32>, tensor<?xi32>) {
  %w = mpk.weight ["w"] : tensor<8x8xf32>
  %x = mpk.gather %w, %t : tensor<?x8xf32>
  func.return %x, %t : tensor<?x8xf32>, tensor<?xi32>
}
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %logits, %next = mpk_loop.call @step %batch : tensor<?x9xf32>, tensor<?xi32>
    mpk_loop.commit %batch, %next
  }
}

// -----

// CHECK: mpk_loop.call: @step has a KV cache, so it needs a page table
func.func @step(%t: tensor<?xi32>, %p: tensor<?xi32>, %s: tensor<?xi32>) -> (tensor<?x8xf32>, tensor<?xi32>) {
  %cache = mpk.cache ["c"] : !mpk.cache<1, 16>
  %w = mpk.weight ["w"] : tensor<8x8xf32>
  %x = mpk.gather %w, %t : tensor<?x8xf32>
  func.return %x, %t : tensor<?x8xf32>, tensor<?xi32>
}
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %logits, %next = mpk_loop.call @step %batch : tensor<?x8xf32>, tensor<?xi32>
    mpk_loop.commit %batch, %next
  }
}

// -----

// CHECK: mpk_loop.call: @step has mpk.requests, so it needs the batch's mpk_loop.segments
func.func @step(%t: tensor<?xi32>, %p: tensor<?xi32>, %s: tensor<?xi32>) -> (tensor<?x8xf32>, tensor<?xi32>)
    attributes {mpk.rows = 4, mpk.requests = 2} {
  %w = mpk.weight ["w"] : tensor<8x8xf32>
  %x = mpk.gather %w, %t : tensor<?x8xf32>
  func.return %x, %t : tensor<?x8xf32>, tensor<?xi32>
}
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %logits, %next = mpk_loop.call @step %batch : tensor<?x8xf32>, tensor<?xi32>
    mpk_loop.commit %batch, %next
  }
}

// -----

// CHECK: mpk.requests belongs on a decode step
func.func @step(%t: tensor<?xi32>, %p: tensor<?xi32>, %s: tensor<?xi32>) -> (tensor<?x8xf32>, tensor<?xi32>)
    attributes {mpk.rows = 4, mpk.requests = 2} {
  %w = mpk.weight ["w"] : tensor<8x8xf32>
  %x = mpk.gather %w, %t : tensor<?x8xf32>
  func.return %x, %t : tensor<?x8xf32>, tensor<?xi32>
}

// -----

// CHECK: mpk_loop.serve: a kernel has one step, not @step and @other
func.func @step(%t: tensor<?xi32>, %p: tensor<?xi32>, %s: tensor<?xi32>) -> (tensor<?x8xf32>, tensor<?xi32>) {
  %w = mpk.weight ["w"] : tensor<8x8xf32>
  %x = mpk.gather %w, %t : tensor<?x8xf32>
  func.return %x, %t : tensor<?x8xf32>, tensor<?xi32>
}
func.func @other(%t: tensor<?xi32>, %p: tensor<?xi32>, %s: tensor<?xi32>) -> (tensor<?x8xf32>, tensor<?xi32>) {
  %w = mpk.weight ["w"] : tensor<8x8xf32>
  %x = mpk.gather %w, %t : tensor<?x8xf32>
  func.return %x, %t : tensor<?x8xf32>, tensor<?xi32>
}
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %logits, %next = mpk_loop.call @step %batch : tensor<?x8xf32>, tensor<?xi32>
    mpk_loop.commit %batch, %next
  }
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %logits, %next = mpk_loop.call @other %batch : tensor<?x8xf32>, tensor<?xi32>
    mpk_loop.commit %batch, %next
  }
}

// -----

// CHECK: mpk_loop.sample: needs the logits and then the tokens of an mpk_loop.call
func.func @step(%t: tensor<?xi32>, %p: tensor<?xi32>, %s: tensor<?xi32>) -> (tensor<?x8xf32>, tensor<?xi32>) {
  %w = mpk.weight ["w"] : tensor<8x8xf32>
  %x = mpk.gather %w, %t : tensor<?x8xf32>
  func.return %x, %t : tensor<?x8xf32>, tensor<?xi32>
}
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %logits, %next = mpk_loop.call @step %batch : tensor<?x8xf32>, tensor<?xi32>
    %drawn = mpk_loop.sample %batch, %next, %logits : tensor<?xi32>
    mpk_loop.commit %batch, %drawn
  }
}

// -----

// CHECK: mpk_loop.sample: draws in place of the likeliest tokens, so no other op can use them
func.func @step(%t: tensor<?xi32>, %p: tensor<?xi32>, %s: tensor<?xi32>) -> (tensor<?x8xf32>, tensor<?xi32>) {
  %w = mpk.weight ["w"] : tensor<8x8xf32>
  %x = mpk.gather %w, %t : tensor<?x8xf32>
  func.return %x, %t : tensor<?x8xf32>, tensor<?xi32>
}
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %logits, %next = mpk_loop.call @step %batch : tensor<?x8xf32>, tensor<?xi32>
    %drawn = mpk_loop.sample %batch, %logits, %next : tensor<?xi32>
    mpk_loop.commit %batch, %next
  }
}

// -----

// CHECK: mpk_loop.is_stop: the result must be tensor<?xi1>, not tensor<?xi32>
func.func @step(%t: tensor<?xi32>, %p: tensor<?xi32>, %s: tensor<?xi32>) -> (tensor<?x8xf32>, tensor<?xi32>) {
  %w = mpk.weight ["w"] : tensor<8x8xf32>
  %x = mpk.gather %w, %t : tensor<?x8xf32>
  func.return %x, %t : tensor<?x8xf32>, tensor<?xi32>
}
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %logits, %next = mpk_loop.call @step %batch : tensor<?x8xf32>, tensor<?xi32>
    %ends = mpk_loop.is_stop %next : tensor<?xi32>
    mpk_loop.commit %batch, %next
  }
}

// -----

// CHECK: mpk_loop.commit: tokens must be tensor<?xi32>, not tensor<?x8xf32>
func.func @step(%t: tensor<?xi32>, %p: tensor<?xi32>, %s: tensor<?xi32>) -> (tensor<?x8xf32>, tensor<?xi32>) {
  %w = mpk.weight ["w"] : tensor<8x8xf32>
  %x = mpk.gather %w, %t : tensor<?x8xf32>
  func.return %x, %t : tensor<?x8xf32>, tensor<?xi32>
}
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %logits, %next = mpk_loop.call @step %batch : tensor<?x8xf32>, tensor<?xi32>
    mpk_loop.commit %batch, %logits
  }
}

// -----

// CHECK: mpk_loop.commit: `ends` must come from mpk_loop.is_stop
func.func @step(%t: tensor<?xi32>, %p: tensor<?xi32>, %s: tensor<?xi32>) -> (tensor<?x8xf32>, tensor<?xi32>) {
  %w = mpk.weight ["w"] : tensor<8x8xf32>
  %x = mpk.gather %w, %t : tensor<?x8xf32>
  func.return %x, %t : tensor<?x8xf32>, tensor<?xi32>
}
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %logits, %next = mpk_loop.call @step %batch : tensor<?x8xf32>, tensor<?xi32>
    mpk_loop.commit %batch, %next, %next
  }
}

// -----

// CHECK: mpk_loop.serve has an mpk_loop.commit that uses a value before it is defined
func.func @step(%t: tensor<?xi32>, %p: tensor<?xi32>, %s: tensor<?xi32>) -> (tensor<?x8xf32>, tensor<?xi32>) {
  %w = mpk.weight ["w"] : tensor<8x8xf32>
  %x = mpk.gather %w, %t : tensor<?x8xf32>
  func.return %x, %t : tensor<?x8xf32>, tensor<?xi32>
}
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    "mpk_loop.commit"(%batch, %next) : (!mpk_loop.batch, tensor<?xi32>) -> ()
  }
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %logits, %next = mpk_loop.call @step %batch : tensor<?x8xf32>, tensor<?xi32>
    mpk_loop.commit %batch, %next
  }
}
