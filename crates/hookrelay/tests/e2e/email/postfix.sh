#!/bin/sh
# Runs a private Postfix instance on loopback until standard input closes. Postfix needs root.
# Usage: postfix.sh PACKAGE_ROOT DIRECTORY PORT
# DIRECTORY holds `extra-main.cf` and `extra-master.cf`. It is deleted on exit.
set -eu
package_root=$1 directory=$2 port=$3
trap 'rm -rf "$directory"' EXIT
cd "$directory"
chmod 755 .

mkdir -p config data queue/pid
for name in active bounce corrupt defer deferred flush hold incoming private public trace; do
  install -d -o daemon "queue/$name"
done
chown daemon data

# No setting changes which commands Postfix accepts. Email that no test routes is discarded.
cat - extra-main.cf >config/main.cf <<END
compatibility_level = 3.6
queue_directory = $directory/queue
data_directory = $directory/data
meta_directory = $directory/config
daemon_directory = $package_root/usr/lib/postfix/sbin
shlib_directory = $package_root/usr/lib/postfix
import_environment = MAIL_CONFIG MAIL_LOGTAG LANG=C LD_LIBRARY_PATH
mail_owner = daemon
setgid_group = mail
maillog_file = $directory/log
maillog_file_prefixes = $directory
myhostname = postfix.example
mydestination =
alias_maps =
inet_interfaces = 127.0.0.1
inet_protocols = ipv4
mynetworks =
smtpd_peername_lookup = no
smtp_dns_support_level = disabled
default_transport = discard
relay_transport = discard
in_flow_delay = 0
END
cat - extra-master.cf >config/master.cf <<END
127.0.0.1:$port inet n - n - - smtpd
cleanup unix n - n - 0 cleanup
qmgr unix n - n 300 1 qmgr
tlsmgr unix - - n - 1 tlsmgr
rewrite unix - - n - - trivial-rewrite
bounce unix - - n - 0 bounce
defer unix - - n - 0 bounce
flush unix n - n - 0 flush
proxymap unix - - n - - proxymap
smtp unix - - n - - smtp
retry unix - - n - - error
discard unix - - n - - discard
anvil unix - - n - 1 anvil
scache unix - - n - 1 scache
postlog unix-dgram n - n - 1 postlogd
END
# Postfix waits for a configuration file that was modified within the last second.
touch -d '1 minute ago' config/*.cf
install -m 644 /dev/null log

LD_LIBRARY_PATH=$package_root/usr/lib/postfix "$package_root/usr/lib/postfix/sbin/master" -c "$directory/config" &
master_pid=$!
read -r _ || true
kill "$master_pid"
wait "$master_pid" 2>/dev/null || true
