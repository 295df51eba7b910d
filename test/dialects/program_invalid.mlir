// RUN: %diagnose | filecheck %s

// CHECK: %later must be defined before it is used
func.func @f() {
  %y = mpk.map neg %later : tensor<2x8xbf16>
  func.return
}

// -----

// CHECK: 4294967296 is too large: integers must be below 2^31
func.func @f(%x: tensor<2x8xbf16>) {
  %y = mpk.slice %x start(4294967296) : tensor<2x4xbf16>
  func.return
}

// -----

// CHECK: mpk.slice: {{.*}}property 'start' expected
func.func @f(%x: tensor<2x8xbf16>) {
  %y = mpk.slice %x : tensor<2x4xbf16>
  func.return
}

// -----

// CHECK: mpk.slice: start must hold integers below 2^31, not 4294967296
func.func @f(%x: tensor<2x8xbf16>) {
  %y = "mpk.slice"(%x) <{start = 4294967296}> : (tensor<2x8xbf16>) -> tensor<2x4xbf16>
  func.return
}

// -----

// CHECK: mpk.mean: takes no attributes, but has axis
func.func @f(%x: tensor<2x8xbf16>) {
  %y = "mpk.mean"(%x) {axis = 0} : (tensor<2x8xbf16>) -> tensor<2x1xbf16>
  func.return
}

// -----

// CHECK: mpk.constant: value is NaN
func.func @f() {
  %y = "mpk.constant"() <{value = 0x7FC00000 : f32}> : () -> tensor<f32>
  func.return
}

// -----

// CHECK: @f has an mpk.map that uses a value before it is defined
func.func @f() {
  %y = "mpk.map"(%y) <{function = "neg"}> : (tensor<f32>) -> tensor<f32>
  func.return
}

// -----

// CHECK: mpk.rows must be a positive integer, not 0
func.func @f() attributes {mpk.rows = 0} {
  %y = mpk.constant 1.0 : tensor<f32>
  func.return
}

// -----

// CHECK: @f must hold either tensor ops, or grids
func.func @f() {
  %y = mpk.constant 1.0 : tensor<f32>
  mpk_task.grid @g shape([1]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  func.return
}

// -----

// CHECK: @f has two grids named @g
func.func @f() {
  mpk_task.grid @g shape([1]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_task.grid @g shape([1]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  func.return
}

// -----

// CHECK: @f has more than one schedule
func.func @f() {
  mpk_task.grid @g shape([1]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_sched.schedule workers(1) pages(2) in_flight(1) {
    mpk_sched.run @g first(0)
  }
  mpk_sched.schedule workers(1) pages(2) in_flight(1) {
    mpk_sched.run @g first(0)
  }
  func.return
}

// -----

// CHECK: @f has grids, so it may return only values of mpk_task.result
func.func @f(%x: tensor<2x8xbf16>) -> tensor<2x8xbf16> {
  mpk_task.grid @g shape([1]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  func.return %x : tensor<2x8xbf16>
}

// -----

// CHECK: @f has 2 sets of attributes for 1 arguments or results
"func.func"() <{sym_name = "f", function_type = (tensor<2x8xbf16>) -> (), arg_attrs = [{}, {}]}> ({
^bb0(%x: tensor<2x8xbf16>):
  %y = mpk.map neg %x : tensor<2x8xbf16>
  func.return
}) : () -> ()

// -----

// CHECK: mpk.constant: trips count from 0, but except_on has -1
func.func @f() {
  %y = mpk.constant 1.0 except_on([2, -1]) : tensor<f32>
  func.return
}
