"""What a C compiler and the C library would tell a header, since neither is read.

The C library's headers are full of one compiler's extensions, and a binding of zlib should not
bind `printf`. So an `#include` of one is skipped, and these macros and types stand in for it.
"""

import errno
import os
import platform
import re
import signal
import socket
import stat
import sys
from collections.abc import Iterator

from pyllama._support.system.machine import OS_MACRO
from pyllama.bindgen import scalars

_IS_LINUX_64 = OS_MACRO == "__linux__" and scalars.POINTER_SIZE == 8
_LIBC, _LIBC_VERSION = platform.libc_ver()

# Those of C, of POSIX, of glibc, and of the compilers.
_HEADERS = """
    assert complex ctype errno fenv float inttypes iso646 limits locale math setjmp signal stdalign
    stdarg stdatomic stdbit stdbool stdckdint stddef stdint stdio stdlib stdnoreturn string tgmath
    threads time uchar wchar wctype

    aio cpio dirent dlfcn fcntl fmtmsg fnmatch ftw glob grp iconv langinfo libgen monetary mqueue
    netdb nl_types poll pthread pwd regex sched search semaphore spawn strings syslog tar termios
    ulimit unistd utime utmpx wordexp

    alloca argp argz byteswap elf endian envz err error execinfo features fstab fts getopt ifaddrs
    libintl link malloc mcheck memory mntent obstack paths printf pty resolv shadow stdio_ext
    syscall sysexits termio ucontext utmp values wait xlocale

    arm_neon arm_sve cpuid unwind Availability AvailabilityMacros TargetConditionals
"""
_FOLDERS = "arpa asm asm-generic bits gnu linux mach machine net netinet netpacket sys"


def is_system_header(name: str) -> bool:
    folder, slash, _ = name.partition("/")
    if slash:
        return folder in _FOLDERS.split()
    return name.removesuffix(".h") in _HEADERS.split() or name.endswith("intrin.h")


def _typedefs(table: dict[str, str]) -> dict[str, str]:
    return {name: scalar for scalar, names in table.items() for name in names.split()}


_EVERYWHERE = {
    "int64_t": "intmax_t int_least64_t int_fast64_t",
    "uint64_t": "uintmax_t uint_least64_t uint_fast64_t u_int64_t",
    "int32_t": "int_least32_t pid_t sig_atomic_t",
    "uint32_t": "uint_least32_t u_int32_t char32_t uid_t gid_t id_t socklen_t in_addr_t useconds_t",
    "int16_t": "int_least16_t",
    "uint16_t": "uint_least16_t u_int16_t char16_t in_port_t u_short ushort",
    "int8_t": "int_least8_t int_fast8_t",
    "uint8_t": "uint_least8_t uint_fast8_t u_int8_t u_char",
    "unsigned int": "u_int uint",
    "unsigned long": "u_long ulong",
}
_ON_LINUX_64 = {
    "long": "off_t off64_t loff_t time_t clock_t suseconds_t blkcnt_t",
    "unsigned long": "dev_t ino_t ino64_t rlim_t nfds_t pthread_t",
    "int": "clockid_t key_t pthread_once_t",
    "unsigned int": "mode_t wint_t pthread_key_t",
    "unsigned short": "sa_family_t __le16 __be16",
    "uint32_t": "__le32 __be32",
    "uint64_t": "__le64 __be64",
}
_OF_THE_KERNEL = {
    f"__{sign}{bits}": f"{'u' * (sign == 'u')}int{bits}_t"
    for sign in "su"
    for bits in (8, 16, 32, 64)
}
_IN_GLIBC_64 = {
    "long": "int_fast16_t int_fast32_t",
    "unsigned long": "uint_fast16_t uint_fast32_t",
}
_ON_MACOS = {"int64_t": "off_t", "long": "time_t", "uint16_t": "mode_t"}

SCALAR_TYPEDEFS = _typedefs(_EVERYWHERE)
"""The integer type that each of the system's typedefs stands for on this platform."""
SCALAR_TYPEDEFS |= _typedefs(_ON_LINUX_64) | _OF_THE_KERNEL if _IS_LINUX_64 else {}
SCALAR_TYPEDEFS |= _typedefs(_IN_GLIBC_64) if _IS_LINUX_64 and _LIBC == "glibc" else {}
SCALAR_TYPEDEFS |= _typedefs(_ON_MACOS) if OS_MACRO == "__APPLE__" else {}

POINTER_TYPEDEFS = ("caddr_t", "iconv_t", "locale_t")

PASSED_AS_POINTERS = ("va_list", "__gnuc_va_list", "__builtin_va_list", "jmp_buf", "sigjmp_buf")
"""A parameter of one of these types is an address, whatever the type holds on this platform."""

_UNKNOWN_LAYOUTS = """
    DIR fd_set fpos_t mbstate_t regex_t regmatch_t glob_t div_t ldiv_t max_align_t
    sigset_t siginfo_t stack_t ucontext_t cpu_set_t sem_t timer_t nlink_t blksize_t
    pthread_attr_t pthread_barrier_t pthread_cond_t pthread_condattr_t pthread_mutex_t
    pthread_mutexattr_t pthread_rwlock_t pthread_spinlock_t mtx_t cnd_t thrd_t once_flag
    atomic_bool atomic_flag atomic_int atomic_uint atomic_long atomic_ulong atomic_size_t
    __int128_t __uint128_t __float128 _Float16 _Float128 __fp16 __bf16
    __m64 __m128 __m128d __m128i __m256 __m256d __m256i __m512 __m512d __m512i
"""
OPAQUE_TYPEDEFS = (
    frozenset(
        {*_UNKNOWN_LAYOUTS.split(), *PASSED_AS_POINTERS, *_typedefs(_ON_LINUX_64)}
        | _typedefs(_IN_GLIBC_64).keys()
    )
    - SCALAR_TYPEDEFS.keys()
)
"""The system's types whose layout is not known. A pointer to one can still be bound."""

TYPEDEFS = (
    *scalars.STANDARD_TYPEDEFS,
    *SCALAR_TYPEDEFS,
    *POINTER_TYPEDEFS,
    *sorted(OPAQUE_TYPEDEFS),
)
"""Every name that is a type before a header has declared any."""

_STRUCTS_ON_LINUX_64 = {
    "timeval": "time_t tv_sec; suseconds_t tv_usec;",
    "timespec": "time_t tv_sec; long tv_nsec;",
    "tm": "int tm_sec, tm_min, tm_hour, tm_mday, tm_mon, tm_year, tm_wday, tm_yday, tm_isdst;"
    "long tm_gmtoff; const char *tm_zone;",
    "iovec": "void *iov_base; size_t iov_len;",
    "pollfd": "int fd; short events, revents;",
    "sockaddr": "sa_family_t sa_family; char sa_data[14];",
    "in_addr": "in_addr_t s_addr;",
    "sockaddr_in": "sa_family_t sin_family; in_port_t sin_port; struct in_addr sin_addr;"
    "unsigned char sin_zero[8];",
}
STRUCTS = _STRUCTS_ON_LINUX_64 if _IS_LINUX_64 else {}
"""The fields of the system's structs that callers have to fill in. The others are opaque."""

_MACROS_OF_HEADERS = {
    "assert.h": ("static_assert _Static_assert",),
    "complex.h": ("complex _Complex",),
    "pthread.h": ("PTHREAD_BARRIER_SERIAL_THREAD (-1)",) if _IS_LINUX_64 else (),
    "stdalign.h": ("alignas _Alignas", "alignof _Alignof"),
    "stdbool.h": ("bool bool", "true 1", "false 0", "__bool_true_false_are_defined 1"),
    "stdio.h": ("_STDIO_H 1", "EOF (-1)"),
    "stdnoreturn.h": ("noreturn _Noreturn",),
}
# Python was compiled against these headers, so one of its modules has their values.
_KNOWN_TO_PYTHON = {
    "errno.h": (errno, r"E[A-Z\d]+"),
    "fcntl.h": (os, r"O_[A-Z]+"),
    "signal.h": (signal, r"SIG(?!RT|STKSZ)[A-Z\d]+"),
    "stdio.h": (os, r"SEEK_(SET|CUR|END)"),
    "sys/socket.h": (socket, r"(AF|SOCK)_[A-Z\d]+"),
    "sys/stat.h": (stat, r"S_I([RWX]\w+|F(DIR|CHR|BLK|REG|IFO|LNK|SOCK))"),
    "unistd.h": (os, r"SEEK_(SET|CUR|END)"),
}


def macros_of(header: str) -> Iterator[str]:
    """The macros that including `header` defines.

    They are not predefined, since a library may have an `EOF` or a `bool` of its own, or test for
    one of them to learn what has been included.
    """
    yield from _MACROS_OF_HEADERS.get(header, ())
    if header in _KNOWN_TO_PYTHON:
        module, pattern = _KNOWN_TO_PYTHON[header]
        for name, value in vars(module).items():
            if re.fullmatch(pattern, name):
                yield f"{name} {int(value)}"


_COMPILER = (
    "__GNUC__ 12",  # makes the headers spell out their deprecations and their alignments
    "__GNUC_MINOR__ 1",
    "__GNUC_PATCHLEVEL__ 0",
    "__STDC__ 1",
    "__STDC_HOSTED__ 1",
    "__STDC_VERSION__ 201112L",
    # To deny an attribute would hide a `packed`, and the layout would be wrong.
    "__has_attribute(name) 1",
    "__has_builtin(name) 0",
    "__extension__",
    *(
        f"__{word}{end} {word}"
        for word in ("restrict", "inline", "const", "signed", "volatile")
        for end in ("", "__")
    ),
    "__attribute __attribute__",
    "__asm __asm__",
    "__thread _Thread_local",
    "__ORDER_LITTLE_ENDIAN__ 1234",
    "__ORDER_BIG_ENDIAN__ 4321",
    f"__BYTE_ORDER__ __ORDER_{sys.byteorder.upper()}_ENDIAN__",
    f"{OS_MACRO} 1",
    f"__{platform.machine().replace('arm64', 'aarch64')}__ 1",
    *(("__LP64__ 1", "_LP64 1") if scalars.POINTER_SIZE == 8 else ()),
    *(("__linux 1", "__unix__ 1", "__unix 1", "__ELF__ 1") if OS_MACRO == "__linux__" else ()),
)
_C_LIBRARY = (
    "NULL ((void *) 0)",
    "CHAR_BIT 8",
    "__CHAR_BIT__ 8",
    "__BEGIN_DECLS",
    "__END_DECLS",
    "__THROW",
    f"__WORDSIZE {8 * scalars.POINTER_SIZE}",
    *(f"{start}BYTE_ORDER __BYTE_ORDER__" for start in ("", "__")),
    *(f"{start}LITTLE_ENDIAN 1234" for start in ("", "__")),
    *(f"{start}BIG_ENDIAN 4321" for start in ("", "__")),
    *(("PATH_MAX 4096", "NAME_MAX 255", "_LFS64_LARGEFILE 1") if OS_MACRO == "__linux__" else ()),
)
# The start of the names of a type's limits, for the signed type and for the unsigned one.
_LIMITS = {
    "signed char": ("SCHAR", "UCHAR"),
    "short": ("SHRT", "USHRT"),
    "int": ("INT", "UINT"),
    "long": ("LONG", "ULONG"),
    "long long": ("LLONG", "ULLONG"),
    "ssize_t": ("SSIZE", "SIZE"),
    "intptr_t": ("INTPTR", "UINTPTR"),
    "ptrdiff_t": ("PTRDIFF", ""),
    **{f"int{bits}_t": (f"INT{bits}", f"UINT{bits}") for bits in (8, 16, 32, 64)},
}


def predefined_macros() -> Iterator[str]:
    """Each is the text that would follow `#define`."""
    yield from _COMPILER + _C_LIBRARY
    if _LIBC == "glibc":
        major, minor, *_ = _LIBC_VERSION.split(".")
        yield from (f"__GLIBC__ {major}", f"__GLIBC_MINOR__ {minor}")
    for name in ("short", "int", "long", "long long", "float", "double", "size_t", "wchar_t"):
        yield f"__SIZEOF_{name.upper().replace(' ', '_')}__ {scalars.size_and_alignment(name)[0]}"
    yield f"__SIZEOF_POINTER__ {scalars.POINTER_SIZE}"
    for name, (signed, unsigned) in [*_LIMITS.items(), ("int64_t", ("INTMAX", "UINTMAX"))]:
        bits = 8 * scalars.size_and_alignment(name)[0]
        suffix = "LL" * (bits == 64)
        yield f"{signed}_MAX {2 ** (bits - 1) - 1}{suffix}"
        yield f"__{signed}_MAX__ {signed}_MAX"
        if signed != "SSIZE":
            yield f"{signed}_MIN (-{signed}_MAX - 1)"
        if unsigned:
            # A type that is narrower than `int` is promoted to it, and so is not unsigned.
            yield f"{unsigned}_MAX {2**bits - 1}{'U' * (bits > 16)}{suffix}"
    for width, suffix in (("8", ""), ("16", ""), ("32", ""), ("64", "LL"), ("MAX", "LL")):
        for name, end in (("INT", suffix), ("UINT", "U" * (width not in ("8", "16")) + suffix)):
            yield f"{name}{width}_C(value) value" + f" ## {end}" * bool(end)
