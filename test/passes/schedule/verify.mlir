// RUN: %diagnose -p mpk-verify-schedule | filecheck %s

// CHECK: race on %a[0:1, 0:4]: task 0 of @fill writes it and task 0 of @use reads it, but nothing orders them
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

// CHECK: func.func @f
// One worker's own order needs no event.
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
    mpk_sched.run @use first(0)
  }
  func.return
}

// -----

// CHECK: race on %a[0:1, 4:8]: task 1 of @fill writes it and task 1 of @use reads it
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
  mpk_task.events producer(@fill) consumer(@use) {
    mpk_task.event count(1) producers([0:1]) consumers([0:2])
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.signal counter producer(@fill) consumer(@use)
    mpk_sched.run @fill first(0)
    mpk_sched.run @use first(2)
  }
  func.return
}

// -----

// CHECK: race on %a[0:1, 0:4]: task 0 of @use in trip 0 reads it and task 0 of @fill in trip 1 writes it
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.repeat trips(2) {
    mpk_task.grid @fill shape([2]) {
      %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
      %one = mpk_tile.constant 1.0 : vector<1x4xf32>
      mpk_tile.store %one, %to
    }
    mpk_task.grid @use shape([2]) {
      %from = mpk_task.view read %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
      %tile = mpk_tile.load %from : vector<1x4xf32>
    }
  }
  mpk_task.events producer(@fill) consumer(@use) {
    mpk_task.event count(2) producers([0:2]) consumers([0:2])
  }
  mpk_task.events producer(@fill) consumer(@fill) {
    mpk_task.event count(2) producers([0:2]) consumers([0:2])
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.signal counter producer(@fill) consumer(@use)
    mpk_sched.signal counter producer(@fill) consumer(@fill)
    mpk_sched.repeat trips(2) {
      mpk_sched.run @fill first(0)
      mpk_sched.run @use first(2)
    }
  }
  func.return
}

// -----

// CHECK: race on %a[0:1, 0:4]: task 1 of @fill writes it and task 0 of @fill writes it, but they belong to one grid
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, 0)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @fill first(0)
  }
  func.return
}

// -----

// CHECK: race on %a[0:1, 0:4]: task 0 of @fill writes it and task 0 of @fill writes it
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([1]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, 0)) : memref<1x4xf32>
    %again = mpk_task.view write %a at((d0)[s0] -> (0, 0)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
    mpk_tile.store %one, %again
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @fill first(0)
  }
  func.return
}

// -----

// CHECK: @fill writes one region of %a twice
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([1]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, 0)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
    mpk_tile.store %one, %to
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @fill first(0)
  }
  func.return
}

// -----

// CHECK: race on %a[0:1, 0:4]: task 0 of @fill writes it and task 0 of @use reads it
// @use sees the tagged %b, which @relay wrote after @fill was done. That says nothing about %a.
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  %b = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @relay shape([2]) {
    %from = mpk_task.view read %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %to = mpk_task.view write %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
    mpk_tile.store %tile, %to
  }
  mpk_task.grid @use shape([2]) {
    %flag = mpk_task.view read %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %from = mpk_task.view read %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %seen = mpk_tile.load %flag : vector<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.tag %b
    mpk_sched.run @fill first(0)
    mpk_sched.run @relay first(0)
    mpk_sched.run @use first(2)
  }
  func.return
}

// -----

// CHECK: race on %a[0:1, 0:4]: task 0 of @fill writes it and task 0 of @refill writes it
// Nobody has seen the first write of these words, so it may land after the second.
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  %b = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @flag shape([2]) {
    %to = mpk_task.view write %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @refill shape([2]) {
    %from = mpk_task.view read %b at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
    mpk_tile.store %tile, %to
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.tag %a
    mpk_sched.tag %b
    mpk_sched.run @fill first(0)
    mpk_sched.run @flag first(0)
    mpk_sched.run @refill first(2)
  }
  func.return
}

// -----

// CHECK: @fill writes only part of the tagged %a, so old tags could recur
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([1]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @use shape([1]) {
    %from = mpk_task.view read %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.tag %a
    mpk_sched.run @fill first(0)
    mpk_sched.run @use first(2)
  }
  func.return
}

// -----

// CHECK: deadlock: task 0 of @fill on worker 0 comes after
// CHECK-NEXT: task 0 of @use on worker 0 waits for
// CHECK-NEXT: the first of these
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
    mpk_sched.tag %a
    mpk_sched.run @use first(0)
    mpk_sched.run @fill first(0)
  }
  func.return
}

// -----

// CHECK: an event @fill -> @use is never reached: its count is 3, for 2 producers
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
  mpk_task.events producer(@fill) consumer(@use) {
    mpk_task.event count(3) producers([0:2]) consumers([0:2])
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.signal counter producer(@fill) consumer(@use)
    mpk_sched.run @fill first(0)
    mpk_sched.run @use first(2)
  }
  func.return
}

// -----

// CHECK: an event @fill -> @use can be reached too early: its count is 1, for 2 producers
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
  mpk_task.events producer(@fill) consumer(@use) {
    mpk_task.event count(1) producers([0:2]) consumers([0:2])
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.signal counter producer(@fill) consumer(@use)
    mpk_sched.run @fill first(0)
    mpk_sched.run @use first(2)
  }
  func.return
}

// -----

// CHECK: nothing signals the events @fill -> @use; add an mpk_sched.signal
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
  mpk_task.events producer(@fill) consumer(@use) {
    mpk_task.event count(2) producers([0:2]) consumers([0:2])
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @fill first(0)
    mpk_sched.run @use first(2)
  }
  func.return
}

// -----

// CHECK: task 1 of @use reads %a[0:1, 4:8] before any write
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([1]) {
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
    mpk_sched.run @use first(0)
  }
  func.return
}

// -----

// CHECK: part of the result %a is never written
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([1]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  %y = mpk_task.result %a : tensor<1x8xf32>
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @fill first(0)
  }
  func.return
}

// -----

// CHECK: the result %b is never written
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  %b = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  %y = mpk_task.result %b : tensor<1x8xf32>
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @fill first(0)
  }
  func.return
}

// -----

// CHECK: @fill declares a write of %a but makes none
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @fill first(0)
  }
  func.return
}

// -----

// CHECK: task 2 of @fill reaches %a[0:1, 8:12], outside memref<1x8xf32>
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([3]) {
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

// CHECK: task 0 of @fill reaches %a[0:1, 2:6], but columns move in aligned groups of 4
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([1]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, 2)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @fill first(0)
  }
  func.return
}

// -----

// CHECK: task 0 of @use reaches %table[0:1, 1:5], but columns move in aligned groups of 4
func.func @f(%indices: tensor<2xi32>) {
  %table = mpk_task.weight ["t"] : memref<?x8xf32>
  %numbers = mpk_task.argument %indices : memref<2xi32>
  mpk_task.grid @use shape([2]) {
    %rows = mpk_task.view read %table at((d0)[s0] -> (0, 1)) : memref<1x4xf32>
    %n = mpk_task.view read %numbers at((d0)[s0] -> (d0)) : memref<1xi32>
    %tile = mpk_tile.gather %rows, %n : vector<1x4xf32>
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @use first(0)
  }
  func.return
}

// -----

// CHECK: @use gathers by indices past the end of %numbers
func.func @f(%indices: tensor<2xi32>) {
  %table = mpk_task.weight ["t"] : memref<?x8xf32>
  %numbers = mpk_task.argument %indices : memref<2xi32>
  mpk_task.grid @use shape([2]) {
    %rows = mpk_task.view read %table at((d0)[s0] -> (0, 0)) : memref<1x4xf32>
    %n = mpk_task.view read %numbers at((d0)[s0] -> (d0)) : memref<2xi32>
    %tile = mpk_tile.gather %rows, %n : vector<2x4xf32>
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @use first(0)
  }
  func.return
}

// -----

// CHECK: @use may reach outside %table: a table of unknown length can only be gathered from
func.func @f() {
  %table = mpk_task.weight ["t"] : memref<?x8xf32>
  mpk_task.grid @use shape([2]) {
    %from = mpk_task.view read %table at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %tile = mpk_tile.load %from : vector<1x4xf32>
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @use first(0)
  }
  func.return
}

// -----

// CHECK: @use streams or gathers from %table, which tasks write
func.func @f(%indices: tensor<2xi32>) {
  %table = mpk_task.alloc : memref<1x8xf32>
  %numbers = mpk_task.argument %indices : memref<2xi32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %table at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_task.grid @use shape([2]) {
    %rows = mpk_task.view read %table at((d0)[s0] -> (0, 0)) : memref<1x4xf32>
    %n = mpk_task.view read %numbers at((d0)[s0] -> (d0)) : memref<1xi32>
    %tile = mpk_tile.gather %rows, %n : vector<1x4xf32>
  }
  mpk_task.events producer(@fill) consumer(@use) {
    mpk_task.event count(2) producers([0:2]) consumers([0:2])
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.signal counter producer(@fill) consumer(@use)
    mpk_sched.run @fill first(0)
    mpk_sched.run @use first(2)
  }
  func.return
}

// -----

// CHECK: race on %cache[0:1, 0:1, 0:1, 0:1]: {{.*}} but the loader fetches a cache ahead of all events
func.func @f(%indices: tensor<2xi32>) {
  %cache = mpk_task.cache ["c"] : memref<1x2x1x1x!mpk_task.stripe<16>>
  %numbers = mpk_task.argument %indices : memref<2xi32>
  mpk_task.grid @first shape([2]) {
    %stripe = mpk_task.view update %cache at((d0)[s0] -> (0, d0, 0, 0)) : memref<1x1x1x1x!mpk_task.stripe<16>>
    %n = mpk_task.view read %numbers at((d0)[s0] -> (d0)) : memref<1xi32>
    %q = mpk_tile.constant 1.0 : vector<1x16xf32>
    %mean, %log = mpk_tile.attention %q, %q, %q, %stripe, %n, %n scale(1.0) : vector<1x16xf32>, vector<1x1xf32>
  }
  mpk_task.grid @second shape([2]) {
    %stripe = mpk_task.view update %cache at((d0)[s0] -> (0, d0, 0, 0)) : memref<1x1x1x1x!mpk_task.stripe<16>>
    %n = mpk_task.view read %numbers at((d0)[s0] -> (d0)) : memref<1xi32>
    %q = mpk_tile.constant 1.0 : vector<1x16xf32>
    %mean, %log = mpk_tile.attention %q, %q, %q, %stripe, %n, %n scale(1.0) : vector<1x16xf32>, vector<1x1xf32>
  }
  mpk_task.events producer(@first) consumer(@second) {
    mpk_task.event count(2) producers([0:2]) consumers([0:2])
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.signal counter producer(@first) consumer(@second)
    mpk_sched.run @first first(0)
    mpk_sched.run @second first(0)
  }
  func.return
}

// -----

// CHECK: two buffers stand for the cache 'c'; declare it once
func.func @f(%indices: tensor<2xi32>) {
  %cache = mpk_task.cache ["c"] : memref<1x2x1x1x!mpk_task.stripe<16>>
  %twin = mpk_task.cache ["c"] : memref<1x2x1x1x!mpk_task.stripe<16>>
  %numbers = mpk_task.argument %indices : memref<2xi32>
  mpk_task.grid @first shape([2]) {
    %stripe = mpk_task.view update %cache at((d0)[s0] -> (0, d0, 0, 0)) : memref<1x1x1x1x!mpk_task.stripe<16>>
    %n = mpk_task.view read %numbers at((d0)[s0] -> (d0)) : memref<1xi32>
    %q = mpk_tile.constant 1.0 : vector<1x16xf32>
    %mean, %log = mpk_tile.attention %q, %q, %q, %stripe, %n, %n scale(1.0) : vector<1x16xf32>, vector<1x1xf32>
  }
  mpk_task.grid @second shape([2]) {
    %stripe = mpk_task.view update %twin at((d0)[s0] -> (0, d0, 0, 0)) : memref<1x1x1x1x!mpk_task.stripe<16>>
    %n = mpk_task.view read %numbers at((d0)[s0] -> (d0)) : memref<1xi32>
    %q = mpk_tile.constant 1.0 : vector<1x16xf32>
    %mean, %log = mpk_tile.attention %q, %q, %q, %stripe, %n, %n scale(1.0) : vector<1x16xf32>, vector<1x1xf32>
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @first first(0)
    mpk_sched.run @second first(0)
  }
  func.return
}

// -----

// CHECK: @first must take row n of %cache with entry n of the slots
func.func @f(%indices: tensor<2xi32>) {
  %cache = mpk_task.cache ["c"] : memref<1x2x1x1x!mpk_task.stripe<16>>
  %numbers = mpk_task.argument %indices : memref<2xi32>
  mpk_task.grid @first shape([2]) {
    %stripe = mpk_task.view update %cache at((d0)[s0] -> (0, d0, 0, 0)) : memref<1x1x1x1x!mpk_task.stripe<16>>
    %n = mpk_task.view read %numbers at((d0)[s0] -> (0)) : memref<1xi32>
    %q = mpk_tile.constant 1.0 : vector<1x16xf32>
    %mean, %log = mpk_tile.attention %q, %q, %q, %stripe, %n, %n scale(1.0) : vector<1x16xf32>, vector<1x1xf32>
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.run @first first(0)
  }
  func.return
}

// -----

// CHECK: 133 workers cannot all be resident on 132 SMs
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_sched.schedule workers(133) pages(2) in_flight(1) {
    mpk_sched.run @fill first(0)
  }
  func.return
}

// -----

// CHECK: 1000 stages need {{[0-9]+}} bytes of shared memory, but the GPU has 232448
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_sched.schedule workers(2) pages(1000) in_flight(1) {
    mpk_sched.run @fill first(0)
  }
  func.return
}

// -----

// CHECK: the ring needs {{[0-9]+}} to {{[0-9]+}} stages, not 1
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_sched.schedule workers(2) pages(1) in_flight(1) {
    mpk_sched.run @fill first(0)
  }
  func.return
}

// -----

// CHECK: 3 stages cannot be in flight in a ring of 2
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.grid @fill shape([2]) {
    %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
    mpk_tile.store %one, %to
  }
  mpk_sched.schedule workers(2) pages(2) in_flight(3) {
    mpk_sched.run @fill first(0)
  }
  func.return
}

// -----

// CHECK: one step has 2000000 tasks; the limit is 1000000
func.func @f() {
  %a = mpk_task.alloc : memref<1x8xf32>
  mpk_task.repeat trips(1000000) {
    mpk_task.grid @fill shape([2]) {
      %to = mpk_task.view write %a at((d0)[s0] -> (0, d0 * 4)) : memref<1x4xf32>
      %one = mpk_tile.constant 1.0 : vector<1x4xf32>
      mpk_tile.store %one, %to
    }
  }
  mpk_sched.schedule workers(4) pages(2) in_flight(1) {
    mpk_sched.repeat trips(1000000) {
      mpk_sched.run @fill first(0)
    }
  }
  func.return
}

// -----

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
