# shellcheck shell=bash
# What makes the lab like a university's cluster: Slurm 24.11 with accounting and limits, and run
# directories behind NFS's caches, with a quota. `lab` reads this file.

NEW_SLURM=$SOFTWARE/slurm-24.11
LIBRARIES=usr/lib/$(uname -m)-linux-gnu
RUNS=$LAB/home/alice/.bundle/runs
DATABASE=(--no-defaults --user=root --innodb-log-file-size=8M --innodb-flush-log-at-trx-commit=0)

# Debian 13's packages are only unpacked, and their programs are pointed at their own libraries.
install_university() {
  [ ! -d "$NEW_SLURM" ] || return 0
  local work deb program
  work=$(mktemp -d "$SOFTWARE/debs.XXXXXX")
  chmod 755 "$work"
  mkdir -p "$work"/{lists,cache/archives}/partial "$work/files/programs"
  touch "$work/status"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian trixie main" \
    >"$work/sources.list"
  local apt=(apt-get -qq -y -oDir::Etc::SourceList="$work/sources.list" -oDir::Etc::SourceParts=-
    -oDir::State::Lists="$work/lists" -oDir::State::status="$work/status" -oDir::Cache="$work/cache")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends \
    slurmctld slurmd slurmdbd slurm-client slurmrestd slurm-wlm-jwt-plugin
  for deb in "$work"/cache/archives/*.deb; do dpkg -x "$deb" "$work/files"; done
  for program in "$work"/files/usr/sbin/slurm* \
    "$work"/files/usr/bin/s{acct,acctmgr,alloc,batch,cancel,control,info,queue,run}; do
    patchelf --set-interpreter "$NEW_SLURM/$LIBRARIES/$(basename "$(patchelf --print-interpreter "$program")")" "$program"
    patchelf --force-rpath --set-rpath "/$LIBRARIES/slurm-wlm:$NEW_SLURM/$LIBRARIES" "$program"
    install -D "$program" "$work/files/programs/${program#"$work/files/usr/"}"
  done
  mariadb-install-db "${DATABASE[@]}" --datadir="$work/files/database" >/dev/null
  mv "$work/files" "$NEW_SLURM"
  rm -r "$work"
}

write_university() {
  cat >>"$LAB/etc/slurm/slurm.conf" <<END
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=login
AccountingStorageEnforce=associations,limits,qos
AccountingStorageTRES=gres/gpu
MinJobAge=${LAB_JOB_AGE:-300}
JobSubmitPlugins=lua
END
  echo "CgroupPlugin=disabled" >"$LAB/etc/slurm/cgroup.conf"
  install -m 600 /dev/stdin "$LAB/etc/slurm/slurmdbd.conf" <<END
DbdHost=login
SlurmUser=root
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
AuthAltTypes=auth/jwt
AuthAltParameters=jwt_key=$LAB/etc/jwt.key
LogFile=$LAB/log/slurmdbd.log
PidFile=$LAB/pid/slurmdbd
END
  # A second cluster, for --clusters. Its one node never comes up.
  mkdir "$LAB/state-annex"
  { sed -E '/^(NodeName|PartitionName)/d; s/^ClusterName=.*/ClusterName=annex/
      s/^(StateSaveLocation|SlurmctldPidFile|SlurmctldLogFile)=.*/&-annex/' "$LAB/etc/slurm/slurm.conf"
    printf '%s\n' SlurmctldPort=6827 SlurmdPort=6828 "NodeName=node2 RealMemory=16384" "PartitionName=far Nodes=ALL Default=YES"
  } >"$LAB/etc/slurm/annex.conf"
  # A test writes a site's own rule to policy.lua, which returns why it rejects `job`.
  : >"$LAB/etc/policy.lua"
  cat >"$LAB/etc/slurm/job_submit.lua" <<END
function slurm_job_submit(description)
  job = description
  local reason = dofile("$LAB/etc/policy.lua")
  if reason then slurm.log_user(reason) end
  return reason and slurm.ERROR or slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
END
  cp "${SELF%/*}/nfs_model.py" "$LAB/etc"
  cp -a "$NEW_SLURM/database" "$LAB/database"
  install -d -m 700 -o 4201 -g 4201 "${RUNS%/*}" "$RUNS"
  mount -t tmpfs -o size=1g,mode=700,uid=4201,gid=4201 quota "$RUNS"
}

# Runs on each host but the laptop, before its daemons.
boot_university() {
  for folder in bin sbin; do
    mount -t overlay -o "lowerdir=$NEW_SLURM/programs/$folder:/usr/$folder" overlay "/usr/$folder"
  done
  mount --bind "$NEW_SLURM/$LIBRARIES/slurm-wlm" "/$LIBRARIES/slurm-wlm"
  /usr/bin/python3 "$LAB/etc/nfs_model.py" "$RUNS" "$LAB/etc/stale" &
  until [ "$(stat -f -c %T "$RUNS")" != tmpfs ]; do sleep 0.1; done
  if [ "$1" = login ]; then
    start_accounting
    slurmctld -c -f /etc/slurm/annex.conf
  fi
}

start_accounting() {
  mariadbd "${DATABASE[@]}" --datadir="$LAB/database" --socket=/tmp/.database \
    --bind-address=127.0.0.1 --skip-grant-tables &
  until nc -z 127.0.0.1 3306; do sleep 0.1; done
  slurmdbd
  until sacctmgr -n show cluster 2>/dev/null; do sleep 0.2; done
  [ -z "$(sacctmgr -n show account science)" ] || return 0
  sacctmgr -iQ <<END
add cluster lab
add cluster annex
add qos few MaxSubmitJobsPerUser=3
add qos many MaxSubmitJobsPerUser=500
add qos short MaxWall=10 MaxSubmitJobsPerUser=3
add qos strict MaxWall=10 Flags=DenyOnLimit
add account science QOS=normal,few,many,short,strict DefaultQOS=normal
add account closed MaxSubmitJobs=0
add user alice,tess,zoe Account=science DefaultAccount=science
add user alice Account=closed
exit
END
}
