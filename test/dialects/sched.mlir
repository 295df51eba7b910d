// RUN: %roundtrip
// RUN: mpk-opt %s --print-op-generic | filecheck %s --check-prefix=GENERIC

// CHECK-LABEL: func.func @scheduled(
// CHECK-NEXT: %buffer = mpk_task.alloc : memref<1x16xbf16>
// CHECK-NEXT: mpk_task.grid @once shape([2]) {
// CHECK-NEXT:   %one = mpk_tile.constant 1.0 : vector<1x4xf32>
// CHECK-NEXT: }
// CHECK-NEXT: mpk_task.repeat trips(3) {
// CHECK-NEXT:   mpk_task.grid @looped shape([2]) {
// CHECK-NEXT:     %two = mpk_tile.constant 2.0 : vector<1x4xf32>
// CHECK-NEXT:   }
// CHECK-NEXT: }
// CHECK-NEXT: mpk_task.events producer(@once) consumer(@looped) {
// CHECK-NEXT:   mpk_task.event count(2) producers([0:2]) consumers([0:2])
// CHECK-NEXT: }
// CHECK-NEXT: mpk_task.events producer(@looped) consumer(@looped) {
// CHECK-NEXT:   mpk_task.event count(1) producers([0:1]) consumers([1:2])
// CHECK-NEXT: }
// CHECK-NEXT: mpk_sched.schedule workers(4) pages(3) in_flight(2) wait_to_fetch profile {
// CHECK-NEXT:   mpk_sched.tag %buffer
// CHECK-NEXT:   mpk_sched.signal tags producer(@once) consumer(@looped)
// CHECK-NEXT:   mpk_sched.signal counter producer(@looped) consumer(@looped)
// CHECK-NEXT:   mpk_sched.run @once first(0)
// CHECK-NEXT:   mpk_sched.repeat trips(3) {
// CHECK-NEXT:     mpk_sched.run @looped first(2)
// CHECK-NEXT:   }
// CHECK-NEXT: }
// CHECK-NEXT: func.return
// GENERIC: "mpk_sched.run"() <{grid = @looped, first = 2 : i64}> : () -> ()
func.func @scheduled() {
  %buffer = mpk_task.alloc : memref<1x16xbf16>
  mpk_task.grid @once shape([2]) {
    %one = mpk_tile.constant 1.0 : vector<1x4xf32>
  }
  mpk_task.repeat trips(3) {
    mpk_task.grid @looped shape([2]) {
      %two = mpk_tile.constant 2.0 : vector<1x4xf32>
    }
  }
  mpk_task.events producer(@once) consumer(@looped) {
    mpk_task.event count(2) producers([0:2]) consumers([0:2])
  }
  mpk_task.events producer(@looped) consumer(@looped) {
    mpk_task.event count(1) producers([0:1]) consumers([1:2])
  }
  mpk_sched.schedule workers(4) pages(3) in_flight(2) wait_to_fetch profile {
    mpk_sched.tag %buffer
    mpk_sched.signal tags producer(@once) consumer(@looped)
    mpk_sched.signal counter producer(@looped) consumer(@looped)
    mpk_sched.run @once first(0)
    mpk_sched.repeat trips(3) {
      mpk_sched.run @looped first(2)
    }
  }
  func.return
}
