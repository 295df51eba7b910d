// RUN: mpk-opt %s -p mpk-dynamic-rows | filecheck %s

// Heads come before tokens, as in transformers' attention. The views become a reshape, a slice and a broadcast.
func.func @main(%x: tensor<11x32xbf16>, %cos: tensor<11x4xf32>) -> tensor<11x16xbf16> {
  %gain = mpk.weight ["gain"] : tensor<4xbf16>
  %halves = mpk.strided %x sizes([4, 11, 4]) strides([8, 32, 1]) offset(4) : tensor<44x4xbf16>
  %each = mpk.strided %cos sizes([4, 44]) strides([0, 1]) offset(0) : tensor<44x4xf32>
  %turned = mpk.map mul %halves, %each : tensor<44x4xbf16>
  %row = mpk.strided %gain sizes([4]) strides([1]) offset(0) : tensor<1x4xbf16>
  %scaled = mpk.map mul %turned, %row : tensor<44x4xbf16>
  %y = mpk.strided %scaled sizes([11, 4, 4]) strides([4, 44, 1]) offset(0) : tensor<11x16xbf16>
  func.return %y : tensor<11x16xbf16>
}

// CHECK:      func.func @main(%x: tensor<?x32xbf16>, %cos: tensor<?x4xf32>) -> tensor<?x16xbf16>
// CHECK-NEXT:   %[[GAIN:.*]] = mpk.weight ["gain"]
// CHECK-NEXT:   %[[HEADS:.*]] = mpk.reshape %x : tensor<?x4x8xbf16>
// CHECK-NEXT:   %[[HALVES:.*]] = mpk.slice %[[HEADS]] start(4) : tensor<?x4x4xbf16>
// CHECK-NEXT:   %[[COS:.*]] = mpk.reshape %cos : tensor<?x1x4xf32>
// CHECK-NEXT:   %[[TURNED:.*]] = mpk.map mul %[[HALVES]], %[[COS]] : tensor<?x4x4xbf16>
// CHECK-NEXT:   %[[SCALED:.*]] = mpk.map mul %[[TURNED]], %[[GAIN]] : tensor<?x4x4xbf16>
// CHECK-NEXT:   %[[Y:.*]] = mpk.reshape %[[SCALED]] : tensor<?x16xbf16>
// CHECK-NEXT:   func.return %[[Y]]
