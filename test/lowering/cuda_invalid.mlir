// RUN: %diagnose -t cuda | filecheck %s

// CHECK: @f has no schedule yet; run mpk-pipeline on it first
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  func.return
}

// -----

// CHECK: race on %a[0:1, 0:4]
// No CUDA is printed for a schedule that does not verify.
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @use shape([2]) {
    %from = mpk_task.view read %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @fill first(0)
    mpk_sched.run @use first(2)
  }
  func.return
}

// -----

// CHECK: a program is one func.func of mpk ops, but this module has 0
func.func @f() {
  func.return
}

// -----

// CHECK: a kernel's buffers hold bf16, f16, f32, i1, i32 or i64, not f64
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  %b = mpk_task.alloc : memref<1x8xf64>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @fill first(0)
  }
  func.return
}

// -----

// CHECK: unknown target 'abacus'; choose from h100
builtin.module attributes {mpk.target = "abacus"} {
  func.func @f() {
    %a = mpk_task.alloc : memref<1x8xf32>
    mpk_task.grid @fill shape([2]) {
      %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
      %one = mpk_tile.constant 1.0 : vector<1x4xf32>
      mpk_tile.store %one, %to
    }
    mpk_sched.schedule workers(4) pages(2) in_flight(1) {
      mpk_sched.run @fill first(0)
    }
    func.return
  }
}

// -----

// CHECK: sm_75 has no bfloat16 tensor cores
builtin.module attributes {mpk.target = {arch = 75, sms = 40, shared_bytes = 65536}} {
  func.func @f() {
    %a = mpk_task.alloc : memref<1x8xf32>
    mpk_task.grid @fill shape([2]) {
      %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
      %one = mpk_tile.constant 1.0 : vector<1x4xf32>
      mpk_tile.store %one, %to
    }
    mpk_sched.schedule workers(4) pages(2) in_flight(1) {
      mpk_sched.run @fill first(0)
    }
    func.return
  }
}
