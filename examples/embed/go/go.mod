module example.com/train

go 1.19

require ddpffi v0.0.0

replace ddpffi => ../../../bindings/go
