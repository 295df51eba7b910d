// RUN: mpk-opt %s --split-input-file -p mpk-pipeline | filecheck %s
// RUN: mpk-opt %S/../../programs/attention.mlir -p mpk-pipeline | filecheck %s --check-prefix=ATTENTION

// Without a scout, the loader keeps more stages on their way.
// ATTENTION: mpk_sched.schedule {{.*}} in_flight(3) {

// CHECK-LABEL: func.func @long_tasks(
// CHECK: mpk_sched.schedule {{.*}} in_flight(2) scout(6)
module attributes {mpk.target = "h100"} {
  func.func @long_tasks(%x: tensor<1x4096xbf16>) -> tensor<1x4096xbf16> {
    %w = mpk.weight ["w"] : tensor<4096x4096xbf16>
    %y = mpk.linear %x, %w : tensor<1x4096xbf16>
    func.return %y : tensor<1x4096xbf16>
  }
}

// -----

// CHECK-LABEL: func.func @long_tasks_on_a_fast_memory(
// CHECK: mpk_sched.schedule {{.*}} in_flight(3) {
module attributes {mpk.target = "h200"} {
  func.func @long_tasks_on_a_fast_memory(%x: tensor<1x4096xbf16>) -> tensor<1x4096xbf16> {
    %w = mpk.weight ["w"] : tensor<4096x4096xbf16>
    %y = mpk.linear %x, %w : tensor<1x4096xbf16>
    func.return %y : tensor<1x4096xbf16>
  }
}

// -----

// CHECK-LABEL: func.func @short_tasks_on_a_fast_memory(
// CHECK: mpk_sched.schedule {{.*}} in_flight(1) scout(6)
module attributes {mpk.target = "h200"} {
  func.func @short_tasks_on_a_fast_memory(%x: tensor<1x4096xbf16>) -> tensor<1x512xbf16> {
    %w = mpk.weight ["w"] : tensor<512x4096xbf16>
    %y = mpk.linear %x, %w : tensor<1x512xbf16>
    func.return %y : tensor<1x512xbf16>
  }
}

// -----

// A default stage would be full once and an eighth full once, for each row of 1,152.
// CHECK-LABEL: func.func @rows_of_nine_slices(
// CHECK: mpk_sched.schedule {{.*}} slices(9) scout(6)
module attributes {mpk.target = "h100"} {
  func.func @rows_of_nine_slices(%x: tensor<1x1152xbf16>) -> tensor<1x4096xbf16> {
    %w = mpk.weight ["w"] : tensor<4096x1152xbf16>
    %y = mpk.linear %x, %w : tensor<1x4096xbf16>
    func.return %y : tensor<1x4096xbf16>
  }
}
