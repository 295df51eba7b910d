// RUN: mpk-opt %s -p mpk-fuse | filecheck %s
// RUN: mpk-opt %s -p mpk-fuse,mpk-fuse | filecheck %s
// RUN: mpk-opt %s -p 'mpk-fuse{neighbours=false}' | filecheck %s --check-prefix=APART

// CHECK-LABEL: func.func @prologue_and_epilogue(
// CHECK-NEXT: %[[OUT:.*]] = mpk.fused {
// CHECK-NEXT:   %[[NORMED:.*]] = mpk.rms_norm %x
// CHECK-NEXT:   %[[W:.*]] = mpk.weight ["w"]
// CHECK-NEXT:   %[[PRODUCT:.*]] = mpk.linear %[[NORMED]], %[[W]]
// CHECK-NEXT:   %[[SUM:.*]] = mpk.map add %x, %[[PRODUCT]]
// CHECK-NEXT:   mpk.yield %[[SUM]]
// CHECK-NEXT: }
// CHECK-NEXT: func.return %[[OUT]]
// APART-LABEL: func.func @prologue_and_epilogue(
// APART-COUNT-3: mpk.fused
// APART: func.return
// APART-LABEL: func.func @gated(
func.func @prologue_and_epilogue(%x: tensor<1x8xbf16>) -> tensor<1x8xbf16> {
  %w = mpk.weight ["w"] : tensor<8x8xbf16>
  %normed = mpk.rms_norm %x eps(0.001) : tensor<1x8xbf16>
  %product = mpk.linear %normed, %w : tensor<1x8xbf16>
  %y = mpk.map add %x, %product : tensor<1x8xbf16>
  func.return %y : tensor<1x8xbf16>
}

// CHECK-LABEL: func.func @gated(
// CHECK-NEXT: mpk.fused {
// CHECK-NOT: mpk.fused
// CHECK: %[[HIDDEN:.*]] = mpk.map mul
// CHECK-NEXT: mpk.yield %[[HIDDEN]]
func.func @gated(%x: tensor<1x8xbf16>, %w: tensor<16x8xbf16>) -> tensor<1x8xbf16> {
  %both = mpk.linear %x, %w : tensor<1x16xbf16>
  %gate = mpk.slice %both start(0) : tensor<1x8xbf16>
  %up = mpk.slice %both start(8) : tensor<1x8xbf16>
  %silu = mpk.map silu %gate : tensor<1x8xbf16>
  %y = mpk.map mul %silu, %up : tensor<1x8xbf16>
  func.return %y : tensor<1x8xbf16>
}

// A task holds only some of the product's columns, so a norm cannot follow in it.
// CHECK-LABEL: func.func @norm_is_no_epilogue(
// CHECK-NEXT: %[[PRODUCT:.*]] = mpk.fused {
// CHECK-NEXT:   mpk.linear
// CHECK-NEXT:   mpk.yield
// CHECK: mpk.fused {
// CHECK-NEXT:   mpk.rms_norm %[[PRODUCT]]
func.func @norm_is_no_epilogue(%x: tensor<1x8xbf16>, %w: tensor<8x8xbf16>) -> tensor<1x8xbf16> {
  %product = mpk.linear %x, %w : tensor<1x8xbf16>
  %y = mpk.rms_norm %product eps(0.001) : tensor<1x8xbf16>
  func.return %y : tensor<1x8xbf16>
}

// CHECK-LABEL: func.func @a_value_that_others_need_is_no_prologue(
// CHECK-NEXT: %[[NORMED:.*]] = mpk.fused {
// CHECK-NEXT:   mpk.rms_norm
// CHECK: %[[Y:.*]] = mpk.fused {
// CHECK-NEXT:   mpk.linear %[[NORMED]], %w
// CHECK: func.return %[[NORMED]], %[[Y]]
func.func @a_value_that_others_need_is_no_prologue(%x: tensor<1x8xbf16>, %w: tensor<8x8xbf16>)
    -> (tensor<1x8xbf16>, tensor<1x8xbf16>) {
  %normed = mpk.rms_norm %x eps(0.001) : tensor<1x8xbf16>
  %y = mpk.linear %normed, %w : tensor<1x8xbf16>
  func.return %normed, %y : tensor<1x8xbf16>, tensor<1x8xbf16>
}

// CHECK-LABEL: func.func @logits_and_argmax(
// CHECK-NEXT: mpk.fused {
// CHECK-NEXT:   %[[LOGITS:.*]] = mpk.linear
// CHECK-NEXT:   %[[NEXT:.*]] = mpk.argmax %[[LOGITS]]
// CHECK-NEXT:   mpk.yield %[[LOGITS]], %[[NEXT]]
func.func @logits_and_argmax(%x: tensor<1x8xbf16>, %w: tensor<8x8xbf16>) -> (tensor<1x8xf32>, tensor<1xi32>) {
  %logits = mpk.linear %x, %w : tensor<1x8xf32>
  %next = mpk.argmax %logits : tensor<1xi32>
  func.return %logits, %next : tensor<1x8xf32>, tensor<1xi32>
}

// Its write to the cache matters even if its result does not.
// CHECK-LABEL: func.func @unused_attention_stays(
// CHECK-NEXT: mpk.fused {
// CHECK:   mpk.rope
// CHECK:   mpk.attention
func.func @unused_attention_stays(%x: tensor<1x1x16xbf16>, %angle: tensor<16xf32>, %at: tensor<1xi32>) {
  %k = mpk.rope %x, %angle, %angle : tensor<1x1x16xbf16>
  %cache = mpk.cache ["cache"] : !mpk.cache<1, 16>
  %y = mpk.attention %x, %k, %x, %cache, %at, %at scale(1.0) : tensor<1x1x16xbf16>
  func.return
}
