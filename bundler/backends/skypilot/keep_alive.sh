# shellcheck shell=bash disable=SC2154
# SkyPilot's own job on each machine. Its idle timer starts when this ends, so this lasts as long
# as the machines are of use. Lines above it set quiet_minutes, hold_seconds and public_key.
root=$HOME/.bundle
state=$root/machine
mapfile -t addresses < <(grep . <<<"$SKYPILOT_NODE_IPS")

install_package() {
  sudo apt-get --version >/dev/null || return
  # A new machine's own updates may hold apt's locks for a while.
  for _ in 1 2 3 4 5; do
    sudo apt-get update -qq &&
      sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$1" && return
    sleep 10
  done
  return 1
}

share_root() {
  install_package nfs-kernel-server || return
  for address in "${addresses[@]:1}"; do
    sudo exportfs -o rw,async,no_subtree_check,no_root_squash "$address:$root" || return
  done
}

lead() {
  mkdir -p "$state"
  if [ "${#addresses[@]}" -gt 1 ] && ! share_root >"$state/said" 2>&1; then
    mv "$state/said" "$state/failed"
    return 1
  fi
  touch "$state/ready-0"
  # An upload or an install keeps changing files. If none changes, the laptop has gone.
  until [ -s "$state/pid" ]; do
    if [ -z "$(find "$root" -mmin "-$quiet_minutes" -print -quit)" ]; then
      mkdir "$state/claim" 2>/dev/null && return
      sleep 10
      [ -s "$state/pid" ] || return 0
    fi
    sleep 1
  done
  while [ -d "/proc/$(cat "$state/pid")" ]; do sleep 1; done
  SECONDS=0
  until [ -e "$state/fetched" ]; do
    [ "$hold_seconds" != forever ] && [ "$SECONDS" -ge "$hold_seconds" ] && return
    sleep 1
  done
}

follow() {
  install_package nfs-common || return
  SECONDS=0
  until sudo mount -t nfs -o actimeo=1,lookupcache=positive "${addresses[0]}:$root" "$root"; do
    [ "$SECONDS" -lt 600 ] || return
    sleep 1
  done
  touch "$state/ready-$SKYPILOT_NODE_RANK"
  until [ -e "$state/over" ]; do
    for order in "$state"/order-*; do
      [ -f "$order" ] && mkdir "$state/taken-$SKYPILOT_NODE_RANK-${order##*/}" 2>/dev/null &&
        # As after a login, like the first node's, and with nothing of SkyPilot's own Ray.
        { env -i HOME="$HOME" USER="$USER" SKYPILOT_NODE_RANK="$SKYPILOT_NODE_RANK" \
          /bin/bash -l "$order" </dev/null & }
    done
    sleep 0.5
  done
}

[ -z "$public_key" ] || printf '\n%s\n' "$public_key" >>"$HOME/.ssh/authorized_keys"
install -d -m 700 "$root"
if [ "$SKYPILOT_NODE_RANK" = 0 ]; then
  trap 'touch "$state/over"' EXIT
  lead
else
  follow
fi
