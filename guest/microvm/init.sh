# The first program of a microVM. Python is not on the disk that Linux boots from (vda), so a shell lays the
# other layers (vdc onwards) over that one, and then hands over to the agent. vdb will be scratch space.
# The host puts lines before these: $lowest is what lies beneath the layers, and "$@" starts the agent.
mount -n -t tmpfs -o mode=755 boot /.sandbox/boot
cd /.sandbox/boot
disks= layers=$lowest
for disk in /dev/vd[c-z]; do
  disks="$disks ${disk#/dev/}" layers=${disk#/dev/}:$layers
done
mkdir changes work root $disks
for disk in $disks; do
  mount -n -t squashfs -o ro "/dev/$disk" "$disk"
done
mount -n -t overlay -o "lowerdir=$layers,upperdir=changes,workdir=work" root root
mount -n --bind /dev root/dev
exec chroot root "$@"
