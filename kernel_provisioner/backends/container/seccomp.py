"""The system calls that a container may make. Data only.

A call that is not listed fails as if Linux lacked it, which programs know how to live with. One in another
architecture's convention kills its thread. Left out on purpose: bpf, io_uring, keyrings, userfaultfd, perf,
modules, file handles, the new mount calls, setns, and clone3, whose flags a filter cannot read.
"""

import errno
import socket
from typing import Any

_FILES = """
    access chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 faccessat faccessat2
    fadvise64 fallocate fchdir fchmod fchmodat fchown fchownat fcntl fdatasync fgetxattr flistxattr flock
    fremovexattr fsetxattr fstat fstatfs fsync ftruncate futimesat getcwd getdents getdents64 getxattr
    inotify_add_watch inotify_init inotify_init1 inotify_rm_watch ioctl lchown lgetxattr link linkat listxattr
    llistxattr lremovexattr lseek lsetxattr lstat mkdir mkdirat mknod mknodat newfstatat open openat openat2
    pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2 read readahead readlink readlinkat readv
    removexattr rename renameat renameat2 rmdir sendfile setxattr splice stat statfs statx symlink symlinkat
    sync sync_file_range syncfs tee truncate umask unlink unlinkat utime utimensat utimes write writev
    io_cancel io_destroy io_getevents io_setup io_submit
"""
_MEMORY = """
    brk get_mempolicy madvise mbind membarrier memfd_create mincore mlock mlock2 mlockall mmap mprotect mremap
    msync munlock munlockall munmap pkey_alloc pkey_free pkey_mprotect set_mempolicy
"""
_PROCESSES = """
    arch_prctl capget capset exit exit_group fork futex futex_waitv getcpu getegid geteuid getgid getgroups
    getpgid getpgrp getpid getppid getpriority getrandom getresgid getresuid getrlimit getrusage getsid gettid
    getuid get_robust_list ioprio_get ioprio_set landlock_add_rule landlock_create_ruleset
    landlock_restrict_self pidfd_open prctl prlimit64 process_vm_readv process_vm_writev ptrace rseq
    sched_get_priority_max sched_get_priority_min sched_getaffinity sched_getattr sched_getparam
    sched_getscheduler sched_rr_get_interval sched_setaffinity sched_setattr sched_setparam sched_setscheduler
    sched_yield seccomp set_robust_list set_tid_address setfsgid setfsuid setgid setgroups setpgid setpriority
    setregid setresgid setresuid setreuid setrlimit setsid setuid sysinfo times uname vfork wait4 waitid
"""
_SIGNALS_AND_TIME = """
    alarm clock_getres clock_gettime clock_nanosleep getitimer gettimeofday kill nanosleep pause
    pidfd_send_signal restart_syscall rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn
    rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo setitimer sigaltstack signalfd signalfd4 tgkill time
    timer_create timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create timerfd_gettime
    timerfd_settime tkill
"""
_TALKING = """
    accept accept4 bind connect epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait
    eventfd eventfd2 getpeername getsockname getsockopt listen poll ppoll pselect6 recvfrom recvmmsg recvmsg
    select sendmmsg sendmsg sendto setsockopt shutdown
    msgctl msgget msgrcv msgsnd semctl semget semop semtimedop shmat shmctl shmdt shmget
"""
_AGENT = "mount umount2 unshare"  # The agent takes these from the kernel with a second filter.

_NEW_NAMESPACES = 0x7E020000  # Every CLONE_NEW* flag of clone.
# Only families that end at the network namespace. vsock, for one, does not. Packet sockets need a capability.
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_PACKET)


def profile(listener: str) -> dict[str, Any]:
    """``listener`` is the socket to which runc sends the descriptor on which exec calls wait."""

    def allow(names: str, *first_arguments: dict[str, Any]) -> dict[str, Any]:
        return {"names": names.split(), "action": "SCMP_ACT_ALLOW", "args": list(first_arguments)}

    def equal(index: int, value: int) -> dict[str, Any]:
        return {"index": index, "value": int(value), "op": "SCMP_CMP_EQ"}

    return {
        "defaultAction": "SCMP_ACT_ERRNO",
        "defaultErrnoRet": errno.ENOSYS,
        "listenerPath": listener,
        "syscalls": [
            *map(allow, (_FILES, _MEMORY, _PROCESSES, _SIGNALS_AND_TIME, _TALKING, _AGENT)),
            allow("clone", {"index": 0, "value": _NEW_NAMESPACES, "valueTwo": 0, "op": "SCMP_CMP_MASKED_EQ"}),
            *(allow("socket", equal(0, family)) for family in _FAMILIES),
            allow("socket", equal(0, socket.AF_NETLINK), equal(2, socket.NETLINK_ROUTE)),
            allow("socketpair", equal(0, socket.AF_UNIX)),
            {"names": ["execve", "execveat"], "action": "SCMP_ACT_NOTIFY"},
        ],
    }
