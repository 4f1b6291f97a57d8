;; An agent whose `decide` traps. A test puts one of the other files in place of the marked line.
(component
  ;; MISCHIEF

  (core module $main
    (memory (export "memory") 1)
    (func (export "realloc") (param i32 i32 i32 i32) (result i32) i32.const 1024)
    (func (export "decide")
      (param i32) (result i32)
      unreachable))
  (core instance $main (instantiate $main))

  (type $scope' (enum "project" "task" "user"))
  (export $scope "scope" (type $scope'))
  (type $tier' (enum "working" "episodic" "semantic"))
  (export $tier "tier" (type $tier'))
  (type $effect' (enum "read" "draft" "write"))
  (export $effect "effect" (type $effect'))
  (type $status' (enum "ok" "refused" "error"))
  (export $status "status" (type $status'))
  (type $reason' (enum "refused" "invalid-decision" "tool-failure" "budget-exhausted" "agent-failure"))
  (export $reason "reason" (type $reason'))
  (type $entry' (record
    (field "id" string) (field "scope" $scope) (field "tier" $tier) (field "text" string)
    (field "created-at" string)))
  (export $entry "entry" (type $entry'))
  (type $spec' (record
    (field "name" string) (field "description" string) (field "parameters" string)
    (field "side-effect" $effect)))
  (export $spec "spec" (type $spec'))
  (type $observation' (record
    (field "tool" (option string)) (field "status" $status) (field "content" string)))
  (export $observation "observation" (type $observation'))
  (type $past' (record
    (field "tool" (option string)) (field "arguments" string) (field "status" (option $status))
    (field "content" string)))
  (export $past "past" (type $past'))
  (type $turn' (record
    (field "goal" string) (field "calls" (list $past)) (field "answer" (option string))
    (field "stop-reason" string)))
  (export $turn "turn" (type $turn'))
  (type $context' (record
    (field "run-id" string) (field "step" u32) (field "goal" string) (field "instructions" string)
    (field "state-summary" string) (field "observations" (list $observation))
    (field "tools" (list $spec)) (field "memory" (list $entry)) (field "history" (list $turn))
    (field "budget-tokens" u32)))
  (export $context "context" (type $context'))
  (type $call' (record (field "tool" string) (field "arguments" string)))
  (export $call "call" (type $call'))
  (type $stop' (record (field "reason" $reason) (field "why" string)))
  (export $stop "stop" (type $stop'))
  (type $decision' (variant
    (case "answer" string) (case "call" (list $call)) (case "ask" string) (case "stop" $stop)))
  (export $decision "decision" (type $decision'))

  (func $decide (param "context" $context) (result $decision)
    (canon lift (core func $main "decide")
      (memory (core memory $main "memory")) (realloc (core func $main "realloc"))))
  (instance $agent (export "decide" (func $decide)))
  (export "bulkhead:agent/agent@0.1.0" (instance $agent)))
