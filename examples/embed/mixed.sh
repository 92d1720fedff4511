#!/bin/sh
# One rank of a mixed job: rank N runs the Nth language of the list.
#   ddpffi run --nproc-per-node 4 --no-python mixed.sh python,c,go,ruby DIGITS OUTPUT_FOLDER
# BUILT names the folder of the compiled programs, and PYTHON the interpreter.
set -eu
here=$(dirname "$0")
language=$(printf '%s,\n' "${1:?give a list of languages}" | cut -d , -f $((RANK + 1)))
shift

case $language in
  c | cpp | go | rust) exec "${BUILT:-$here/../../build/embed}/train-$language" "$@" ;;
  c-network) exec "${BUILT:-$here/../../build/embed}/network-c" "$@" ;;
  go-network | rust-network)
    exec "${BUILT:-$here/../../build/embed}/train-${language%-network}" --network "$@" ;;
  python-network) exec "${PYTHON:-python3}" "$here/python/train_network.py" "$@" ;;
  node) NODE_PATH=${BUILT:-$here/../../build/embed}/node_modules exec node "$here/node/train.js" "$@" ;;
  ruby) exec ruby -I "$here/../../bindings/ruby/lib" "$here/ruby/train.rb" "$@" ;;
  python) exec "${PYTHON:-python3}" "$here/python/train_ddpffi.py" "$@" ;;
  ctypes) exec "${PYTHON:-python3}" -S "$here/python/train_ctypes.py" "$@" ;;
  stock) exec "${PYTHON:-python3}" "$here/python/train_stock.py" "$@" ;;
  c-join-stock) exec "${BUILT:-$here/../../build/embed}/train-c" "$@" --join-stock ;;
esac
echo "$0: rank $RANK has no known language: '$language'" >&2
exit 2
