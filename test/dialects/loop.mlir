// RUN: %roundtrip

// CHECK:      mpk_loop.serve {
// CHECK-NEXT:   %pages = mpk_loop.page_table : !mpk_loop.page_table
// CHECK-NEXT:   mpk_loop.phase {
// CHECK-NEXT:     %batch = mpk_loop.batch : !mpk_loop.batch
// CHECK-NEXT:     %segments = mpk_loop.segments %batch : !mpk_loop.segments
// CHECK-NEXT:     %logits, %likeliest = mpk_loop.call @step %segments, %pages : tensor<?x8xf32>, tensor<?xi32>
// CHECK-NEXT:     mpk_loop.meet
// CHECK-NEXT:     %drawn = mpk_loop.sample %batch, %logits, %likeliest : tensor<?xi32>
// CHECK-NEXT:     %ends = mpk_loop.is_stop %drawn : tensor<?xi1>
// CHECK-NEXT:     mpk_loop.commit %batch, %drawn, %ends
// CHECK-NEXT:   }
// CHECK-NEXT:   mpk_loop.phase {
// CHECK-NEXT:     %rows = mpk_loop.batch : !mpk_loop.batch
// CHECK-NEXT:     %unused, %greedy = mpk_loop.call @step %rows : tensor<?x8xf32>, tensor<?xi32>
// CHECK-NEXT:     mpk_loop.meet
// CHECK-NEXT:     mpk_loop.commit %rows, %greedy
// CHECK-NEXT:   }
// CHECK-NEXT: }
func.func @step(%tokens: tensor<?xi32>, %positions: tensor<?xi32>, %slots: tensor<?xi32>)
    -> (tensor<?x8xf32>, tensor<?xi32>) {
  %table = mpk.weight ["table"] : tensor<8x8xf32>
  %scores = mpk.gather %table, %tokens : tensor<?x8xf32>
  %next = mpk.argmax %scores : tensor<?xi32>
  func.return %scores, %next : tensor<?x8xf32>, tensor<?xi32>
}
mpk_loop.serve {
  %pages = mpk_loop.page_table : !mpk_loop.page_table
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %segments = mpk_loop.segments %batch : !mpk_loop.segments
    %logits, %likeliest = mpk_loop.call @step %segments, %pages : tensor<?x8xf32>, tensor<?xi32>
    mpk_loop.meet
    %drawn = mpk_loop.sample %batch, %logits, %likeliest : tensor<?xi32>
    %ends = mpk_loop.is_stop %drawn : tensor<?xi1>
    mpk_loop.commit %batch, %drawn, %ends
  }
  mpk_loop.phase {
    %rows = mpk_loop.batch : !mpk_loop.batch
    %unused, %greedy = mpk_loop.call @step %rows : tensor<?x8xf32>, tensor<?xi32>
    mpk_loop.meet
    mpk_loop.commit %rows, %greedy
  }
}
