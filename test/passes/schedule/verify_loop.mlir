// RUN: %diagnose -p mpk-verify-schedule | filecheck %s

// Two requests' logits lie in one row, where their owners would not find them.
// CHECK: the loop needs a row of %scores for each request, but it is memref<1x16xf32>
func.func @step(%t: tensor<?xi32>, %p: tensor<?xi32>, %s: tensor<?xi32>) -> (tensor<?x8xf32>, tensor<?xi32>)
    attributes {mpk.rows = 2} {
  %scores = mpk_task.alloc : memref<1x16xf32>
  %best = mpk_task.alloc : memref<2x1xi32>
  mpk_task.grid @fill shape([1]) {
    %all = mpk_task.view write %scores at((d0)[s0] -> (0, 0)) : memref<1x16xf32>
    %each = mpk_task.view write %best at((d0)[s0] -> (0, 0)) : memref<2x1xi32>
    %ones = mpk_tile.constant 1.0 : vector<1x16xf32>
    %zeros = mpk_tile.constant 0.0 : vector<2x1xf32>
    mpk_tile.store %ones, %all
    mpk_tile.store %zeros, %each
  }
  %x = mpk_task.result %scores : tensor<?x8xf32>
  %y = mpk_task.result %best : tensor<?xi32>
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @fill first(0)
  }
  func.return %x, %y : tensor<?x8xf32>, tensor<?xi32>
}
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %logits, %next = mpk_loop.call @step %batch : tensor<?x8xf32>, tensor<?xi32>
    mpk_loop.meet
    mpk_loop.commit %batch, %next
  }
}
