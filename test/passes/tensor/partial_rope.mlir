// RUN: mpk-opt %s -p mpk-recognize | filecheck %s
// RUN: mpk-opt %s -p mpk-recognize,mpk-fuse,mpk-tile | mpk-opt | filecheck %s --check-prefix=TILE

// CHECK-LABEL: func.func @first_columns
// CHECK-NEXT:    %[[Y:.*]] = mpk.rope %x, %cos, %sin width(12) : tensor<1x32xbf16>
// CHECK-NEXT:    func.return %[[Y]]

// TILE-LABEL: func.func @first_columns
// TILE:         mpk_tile.rotate_half %{{.*}} width(12) : vector<1x32xf32>
// TILE-NEXT:    mpk_tile.pad %{{.*}} value(1.0) : vector<1x32xf32>
// TILE-NEXT:    mpk_tile.pad %{{.*}} value(0.0) : vector<1x32xf32>
func.func @first_columns(%x: tensor<1x32xbf16>, %cos: tensor<12xf32>, %sin: tensor<12xf32>) -> tensor<1x32xbf16> {
  %front = mpk.slice %x start(0) : tensor<1x12xbf16>
  %rest = mpk.slice %x start(12) : tensor<1x20xbf16>
  %turned = mpk.rope %front, %cos, %sin : tensor<1x12xbf16>
  %y = mpk.concat %turned, %rest : tensor<1x32xbf16>
  func.return %y : tensor<1x32xbf16>
}
