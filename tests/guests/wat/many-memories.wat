;; Three memories of 64 MiB: each is under the limit, and together they are over it.
(core module $memories (memory 1024) (memory 1024) (memory 1024))
(core instance (instantiate $memories))
