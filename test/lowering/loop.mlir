// RUN: mpk-opt %s -p mpk-pipeline -t cuda | filecheck %s
// RUN: mpk-opt %S/../dialects/loop.mlir -p mpk-pipeline -t cuda | filecheck %s --check-prefix=PHASES

// PHASES:      #include <mpk/loop/sample.cuh>
// PHASES:      loop.begin_step();
// PHASES-NEXT: do {
// PHASES-NEXT:   compute(worker);
// PHASES-NEXT:   loop.meet(worker);
// PHASES-NEXT:   sample_rows<8>(launch, loop, worker, logits, tokens);
// PHASES-NEXT:   loop.commit</*EndsAtStop=*/true>(worker, tokens);
// PHASES-NEXT:   if (!loop.begin_step()) break;
// PHASES-NEXT:   compute(worker);
// PHASES-NEXT:   loop.meet(worker);
// PHASES-NEXT:   loop.commit</*EndsAtStop=*/false>(worker, tokens);
// PHASES-NEXT: } while (loop.begin_step());

// A loop that does not sample has no sampler.
// CHECK-NOT:  sample
// CHECK:      loop.meet(worker);
// CHECK-NEXT: loop.commit<
func.func @step(%t: tensor<?xi32>, %p: tensor<?xi32>, %s: tensor<?xi32>) -> (tensor<?x8xf32>, tensor<?xi32>) {
  %w = mpk.weight ["w"] : tensor<8x8xf32>
  %x = mpk.gather %w, %t : tensor<?x8xf32>
  %best = mpk.argmax %x : tensor<?xi32>
  func.return %x, %best : tensor<?x8xf32>, tensor<?xi32>
}
mpk_loop.serve {
  mpk_loop.phase {
    %batch = mpk_loop.batch : !mpk_loop.batch
    %logits, %next = mpk_loop.call @step %batch : tensor<?x8xf32>, tensor<?xi32>
    mpk_loop.meet
    mpk_loop.commit %batch, %next
  }
}
