# shellcheck shell=bash
# Argument parsing, platform settings and the torchrun command for all job scripts.
# The scripts set `jobs_directory` and source this file. docs/launching.md describes the variables.

python=${PYTHON:-python3}

exit_with_error() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 2
}

print_usage() {
  printf 'Usage: %s [--dry-run] cuda|ascend|cpu CONFIG [MEGATRON OR --kv-pipe-* FLAGS]\n' "${0##*/}"
}

# validate_integer NAME VALUE MIN MAX
validate_integer() {
  if ! [[ $2 =~ ^(0|[1-9][0-9]{0,8})$ ]] || (($2 < $3 || $2 > $4)); then
    exit_with_error "$1 is '$2'. Set it to an integer from $3 to $4."
  fi
}

parse_arguments() {
  local argument positional=()
  dry_run=false
  for argument in "$@"; do
    case $argument in
      -h | --help) print_usage && exit 0 ;;
      --dry-run) dry_run=true ;;
      *) positional+=("$argument") ;;
    esac
  done
  ((${#positional[@]} >= 2)) || exit_with_error "a platform and a config are needed. $(print_usage)"
  config=${positional[1]}
  flags=("${positional[@]:2}")
  [ -f "$config" ] || exit_with_error "the config '$config' is not a file. See configs/ for some."
  configure_platform "${positional[0]}"
  if ! $dry_run && ! "$python" -c 'import kvpipe_megatron' >/dev/null 2>&1; then
    exit_with_error "'$python' cannot import KV-Pipe. Activate its environment, or set PYTHON."
  fi
}

# set_default_variable NAME DEFAULT. A variable that is already set keeps its value.
set_default_variable() {
  environment+=("$1=${!1:-$2}")
}

configure_platform() {
  platform=$1
  environment=()
  set_default_variable CUDA_DEVICE_MAX_CONNECTIONS 1
  case $platform in
    cuda)
      find_megatron_script
      ranks_per_node=${NPROC_PER_NODE:-gpu}
      platform_flags=(--distributed-backend nccl)
      ;;
    ascend)
      find_checkout_script MINDSPEED_LLM_DIR
      ranks_per_node=${NPROC_PER_NODE:-8}
      set_default_variable PYTORCH_NPU_ALLOC_CONF expandable_segments:True
      set_default_variable HCCL_CONNECT_TIMEOUT 3600
      set_default_variable HCCL_EXEC_TIMEOUT 3600
      # torch_npu maps the nccl backend to HCCL.
      platform_flags=(
        --distributed-backend nccl --use-mcore-models --transformer-impl local --ckpt-format torch
        --use-flash-attn --use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb
        --no-masked-softmax-fusion --no-gradient-accumulation-fusion --attention-softmax-in-fp32
      )
      ;;
    cpu)
      find_megatron_script
      ranks_per_node=${NPROC_PER_NODE:-2}
      environment+=(CUDA_VISIBLE_DEVICES= ASCEND_RT_VISIBLE_DEVICES=)
      platform_flags=(--distributed-backend gloo)
      ;;
    *) exit_with_error "the platform is '$platform'. Pass cuda, ascend or cpu first." ;;
  esac
  if [ -n "${NPROC_PER_NODE:-}" ]; then validate_integer NPROC_PER_NODE "$NPROC_PER_NODE" 1 1024; fi
}

find_megatron_script() {
  if [ -n "${MEGATRON_LM_DIR:-}" ]; then
    find_checkout_script MEGATRON_LM_DIR
  else
    script="${jobs_directory:?}/../../kvpipe_megatron/tools/train/script.py"  # needs only the wheel
  fi
}

find_checkout_script() {
  script="${!1:-}/pretrain_gpt.py"
  if [ -z "${!1:-}" ] || [ ! -f "$script" ]; then
    exit_with_error "$1 is '${!1:-}'. Set it to the checkout that holds pretrain_gpt.py."
  fi
}

configure_single_node() {
  node_count=1 node_rank=0
  master_address=127.0.0.1
  read_master_port
}

configure_multi_node() {
  node_count=${NNODES:-}
  node_rank=${NODE_RANK:-${SLURM_NODEID:-}}
  master_address=${MASTER_ADDR:-}
  validate_integer NNODES "$node_count" 1 100000
  validate_integer NODE_RANK "$node_rank" 0 $((node_count - 1))
  [ -n "$master_address" ] || exit_with_error "MASTER_ADDR is not set. Set it to node 0's address."
  read_master_port
}

read_master_port() {
  master_port=${MASTER_PORT:-29500}
  validate_integer MASTER_PORT "$master_port" 1 65534
}

# Set `command`. If a flag is repeated, Megatron uses its last value.
build_command() {
  command=(
    env "${environment[@]}" "$python" -m torch.distributed.run
    --nnodes "$node_count" --node-rank "$node_rank" --nproc-per-node "$ranks_per_node"
    --master-addr "$master_address" --master-port "$master_port"
    -m kvpipe_megatron "$script" --kv-pipe-config "$config" "${platform_flags[@]}" "$@"
  )
}

# Print `command` as one line, quoted for a POSIX shell.
print_command() {
  local argument line='' quote="'\\''"
  for argument in "${command[@]}"; do
    [[ $argument =~ ^[A-Za-z0-9_./:=,+@%-]+$ ]] || argument="'${argument//\'/"$quote"}'"
    line+="${line:+ }$argument"
  done
  printf '%s\n' "$line"
}

# With exec, a scheduler's signals reach torchrun itself.
exec_command() {
  if $dry_run; then print_command; else exec "${command[@]}"; fi
}

run_training() {
  build_command ${flags[@]+"${flags[@]}"}  # bash before 4.4 treats an empty array as unset
  exec_command
}
