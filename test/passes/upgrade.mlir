// RUN: mpk-opt %S/../programs/stored/0.1-tensor.mlir -p mpk-upgrade | filecheck %s
// RUN: mpk-opt %S/../programs/stored/0.1-sched.mlir -p mpk-upgrade,mpk-upgrade | filecheck %s
// RUN: mpk-opt %S/../programs/stored/0.1-task.mlir | filecheck %s

// CHECK-NOT:  mpk.decode
// CHECK:      func.return
// CHECK-NEXT: }
// CHECK-NEXT: mpk_loop.serve {
// CHECK-NEXT:   %pages = mpk_loop.page_table : !mpk_loop.page_table
// CHECK-NEXT:   mpk_loop.phase {
// CHECK-NEXT:     %batch = mpk_loop.batch : !mpk_loop.batch
// CHECK-NEXT:     %segments = mpk_loop.segments %batch : !mpk_loop.segments
// CHECK-NEXT:     %logits, %likeliest = mpk_loop.call @main %segments, %pages : tensor<?x43xf32>, tensor<?xi32>
// CHECK-NEXT:     mpk_loop.meet
// CHECK-NEXT:     %drawn = mpk_loop.sample %batch, %logits, %likeliest : tensor<?xi32>
// CHECK-NEXT:     %ends = mpk_loop.is_stop %drawn : tensor<?xi1>
// CHECK-NEXT:     mpk_loop.commit %batch, %drawn, %ends
// CHECK-NEXT:   }
// CHECK-NEXT: }
// CHECK-NOT:  mpk_loop
