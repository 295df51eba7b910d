// RUN: mpk-opt %S/../programs/decoder.mlir -p mpk-pipeline -t cuda | filecheck %s --check-prefix=DECODE
// RUN: mpk-opt %s -p mpk-pipeline -t cuda | filecheck %s
// RUN: mpk-opt %s -p 'mpk-tile{workers=2},mpk-events,mpk-schedule' -t cuda | filecheck %s --check-prefix=COUNTERS

// DECODE: sm_90
// DECODE: __global__
// DECODE: for (int layer = 0; layer < 4; ++layer)
// DECODE: start_token_loop(

// CHECK: sm_89
// CHECK: kBulkCopy = false
// CHECK-LABEL: struct Buffers
// CHECK: Tagged<bf16>* [[HIDDEN:[a-z_0-9]+]];
// CHECK-LABEL: void run_up_
// CHECK: store({{.*}}buffers.[[HIDDEN]]{{.*}}tag(
// CHECK-LABEL: void run_down_
// CHECK: buffers.[[HIDDEN]]{{.*}}tag(
// CHECK: await_tags(
// CHECK-LABEL: __global__
// CHECK: run_up_
// CHECK-NEXT: run_down_
// CHECK: run_once(

// A barrier comes between a task's stores and its signal, and between a wait and the loads.
// COUNTERS-NOT: Tagged
// COUNTERS-LABEL: void run_up_
// COUNTERS: store(
// COUNTERS: sync_compute_warps();
// COUNTERS-NEXT: signal_event(
// COUNTERS-LABEL: void run_down_
// COUNTERS: await_event({{.*}}, 2);
// COUNTERS-NEXT: sync_compute_warps();
// COUNTERS: Load<
builtin.module attributes {mpk.target = "rtx4090"} {
  func.func @main(%x: tensor<1x32xbf16>) -> tensor<1x32xbf16> {
    %w_up = mpk.weight ["up.weight"] : tensor<64x32xbf16>
    %w_down = mpk.weight ["down.weight"] : tensor<32x64xbf16>
    %hidden = mpk.linear %x, %w_up : tensor<1x64xbf16>
    %y = mpk.linear %hidden, %w_down : tensor<1x32xbf16>
    func.return %y : tensor<1x32xbf16>
  }
}
