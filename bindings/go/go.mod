module ddpffi

go 1.19
