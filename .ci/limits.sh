#!/usr/bin/env bash
# Input past each stated limit must be refused with status 2, within 5 s of CPU and 2 GB of memory.
set -euo pipefail
ringcast=$(realpath "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
failed=0 tried=0

refused() {
    local status=0
    (ulimit -t 5 -v 2000000 && exec "$ringcast" "$@") >/dev/null 2>said.txt || status=$?
    tried=$((tried + 1))
    if [ "$status" != 2 ]; then
        echo "status $status, not 2: ringcast ${*:1:8}" | cut -c1-200
        head -c 300 said.txt
        failed=$((failed + 1))
    fi
}
repeated() { python3 -c 'import sys; print(sys.argv[1] * int(sys.argv[2]), end="")' "$@"; }
node=$'[node]\ngpu = "h100-sxm"\ngpus = 8\nnic_bandwidth = "400Gb/s"\n'

refused topology show /dev/zero
refused import /dev/zero --out new.toml
for change in nodes=4000000000 gpus=1000 nics=100000 radix=4000000000 nvlink_domain_nodes=100000 \
    'hosts=n[0-99999999999]' 'hosts=a[0-999]b[0-999]c[0-999]' oversubscription=inf background=nan; do
    refused topology show superpod-h100 --set "$change"
done
refused topology show superpod-h100 --set kind=dragonfly --set nodes=32768 --set nodes_per_leaf=1 --set nodes_per_group=1
refused collective superpod-h100 --hosts 'n[0-99999999999]'
refused collective dgx-h100 --size 1e30
refused collective dgx-h100 --size "$(repeated 8, 20000)8"
refused train superpod-h100 --model llama3-8b --seq-len 4000000000 --micro-batch 4000000000
refused explain ring --ranks 4000000000

{ printf 'a = '; repeated '[' 100000; } >deep.toml
refused topology show deep.toml
refused run deep.toml
repeated '{"a":' 100000 >deep.json
refused train dgx-h100 --model deep.json
{ printf '<system version="1"><cpu numaid="0">'; repeated '<pci busid="0">' 100000; } >deep.xml
refused import deep.xml --out new.toml
printf '%s[fabric]\nnodes = 2\nlinks = [{ from = "a[1-30000]", to = "a[1-30000]" }]\n' "$node" >links.toml
refused topology show links.toml
printf 'SwitchName=s0 Nodes=n[0-9999999999]\n' >topology.conf
refused import topology.conf --out new.toml
list=$(seq -s, 1 1000)
printf 'topology = "superpod-h100"\n[[study]]\ncommand = "collective"\ngpus = [%s]\nsize = [%s]\nseed = [%s]\n' \
    "$list" "$list" "$list" >sweep.toml
refused run sweep.toml

echo "limits: $((tried - failed)) of $tried inputs refused"
[ "$failed" = 0 ]
