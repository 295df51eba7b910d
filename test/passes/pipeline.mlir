// RUN: mpk-opt %s -p mpk-pipeline -o %t.whole
// RUN: filecheck %s < %t.whole

// It goes on from text at any stage, and leaves a finished schedule as it is.
// RUN: mpk-opt %s -p mpk-recognize,mpk-fuse | mpk-opt -p mpk-tile | mpk-opt -p mpk-pipeline | diff - %t.whole
// RUN: mpk-opt %t.whole -p mpk-pipeline | diff - %t.whole

// CHECK-LABEL: func.func @ours(
// CHECK: mpk_task.grid @up
// CHECK: mpk_task.grid @down
// CHECK: mpk_task.events producer(@up) consumer(@down)
// CHECK: mpk_sched.schedule
// CHECK: mpk_sched.signal tags producer(@up) consumer(@down)
func.func @ours(%x: tensor<1x32xbf16>) -> tensor<1x32xbf16> {
  %w_up = mpk.weight ["up.weight"] : tensor<64x32xbf16>
  %w_down = mpk.weight ["down.weight"] : tensor<32x64xbf16>
  %hidden = mpk.linear %x, %w_up : tensor<1x64xbf16>
  %y = mpk.linear %hidden, %w_down : tensor<1x32xbf16>
  func.return %y : tensor<1x32xbf16>
}

// CHECK-LABEL: func.func @theirs(
// CHECK-NEXT: %unused = arith.addi %n, %n : i32
// CHECK-NEXT: func.return
func.func @theirs(%n: i32) {
  %unused = arith.addi %n, %n : i32
  func.return
}
