;; Handles to a resource of its own, which need no host call.
(type $thing (resource (rep i32)))
(core func $new (canon resource.new $thing))
(core module $hoarder
  (import "" "new" (func $new (param i32) (result i32)))
  (func $hoard (local $count i32)
    (loop $again
      (drop (call $new (i32.const 0)))
      (local.set $count (i32.add (local.get $count) (i32.const 1)))
      (br_if $again (i32.lt_u (local.get $count) (i32.const 1000)))))
  (start $hoard))
(core instance (instantiate $hoarder (with "" (instance (export "new" (func $new))))))
