;; Spins while it is being instantiated.
(core module $spinner (func $spin (loop $again (br $again))) (start $spin))
(core instance (instantiate $spinner))
