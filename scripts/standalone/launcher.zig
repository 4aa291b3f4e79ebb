//! The start of the one file: unpacks the runtime that follows it into the cache, once, and becomes its Python.
//!
//! The file is this program, a .tar.gz, and a `Trailer`. The environment is passed on unchanged, so the programs
//! that pktrace starts are the host's, with the host's libraries.

const std = @import("std");
const fs = std.fs;
const posix = std.posix;
const linux = std.os.linux;

const CANNOT_TRACE = 3; // pktrace's exit code
const ROOTS_CACHE = "/var/cache/pktrace";
const PREFIX = "runtime-";
const UNFINISHED = ".part";
const LOCK = "lock";
const START = "import sys; sys.path.append(sys.prefix + '/packages'); import pktrace.cli.standalone as s; s.main()";

const Trailer = extern struct {
    digest: [16]u8, // of the archive, in hex
    size: [16]u8, // of the archive, in decimal
    magic: [8]u8,
};

var arena = std.heap.ArenaAllocator.init(std.heap.page_allocator);
const allocator = arena.allocator();

fn text(comptime format: []const u8, arguments: anytype) [:0]const u8 {
    return std.fmt.allocPrintZ(allocator, format, arguments) catch @panic("out of memory");
}

fn fail(comptime format: []const u8, arguments: anytype) noreturn {
    std.io.getStdErr().writeAll(text("pktrace: " ++ format ++ "\n", arguments)) catch {};
    posix.exit(CANNOT_TRACE);
}

fn isRoot() bool {
    return linux.geteuid() == 0;
}

fn refuse(folder: []const u8, why: []const u8) noreturn {
    const example = if (isRoot()) "sudo PKTRACE_CACHE=/opt/pktrace pktrace" else "PKTRACE_CACHE=/var/tmp/pktrace-$USER pktrace";
    fail("This file unpacks itself into {s}, but {s}. Choose another folder, as in: {s} ...", .{ folder, why, example });
}

fn inWords(failure: anyerror) []const u8 {
    return switch (failure) {
        error.AccessDenied, error.PermissionDenied => "this user may not write there",
        error.ReadOnlyFileSystem => "its file system is read-only",
        error.NoSpaceLeft, error.DiskQuota => "there is no room for its 75 MB",
        error.NotDir => "a part of that path is not a folder",
        else => text("that failed with {s}", .{@errorName(failure)}),
    };
}

fn variable(name: []const u8) ?[]const u8 {
    const value = posix.getenv(name) orelse return null;
    return if (value.len > 0) value else null;
}

/// Root ignores HOME, which sudo may have left as the user's.
fn chosenCache() []const u8 {
    if (variable("PKTRACE_CACHE")) |folder| return folder;
    if (isRoot()) return ROOTS_CACHE;
    if (variable("XDG_CACHE_HOME")) |folder| return text("{s}/pktrace", .{folder});
    if (variable("HOME")) |folder| return text("{s}/.cache/pktrace", .{folder});
    refuse("~/.cache/pktrace", "HOME is not set");
}

/// `path` has no symbolic links. With an access list, the group's bits are the most that anyone else is granted.
fn requirePrivate(cache: []const u8, path: []const u8, place: enum { inside, above }) !void {
    const status = try posix.fstatat(posix.AT.FDCWD, path, posix.AT.SYMLINK_NOFOLLOW);
    if (!posix.S.ISDIR(status.mode)) return error.NotDir;
    // In a user namespace, the host's root has another number.
    const hosts_root = (try posix.fstatat(posix.AT.FDCWD, "/", 0)).uid;
    const is_ours = status.uid == linux.geteuid() or status.uid == hosts_root;
    const others: u32 = if (isRoot()) 0o022 else 0o002; // a user's group is mostly that user alone
    // In a sticky folder, such as /var/tmp, nobody can replace what is another's.
    const is_shared = status.mode & others != 0 and (place == .inside or status.mode & posix.S.ISVTX == 0);
    if (!is_ours or is_shared) refuse(cache, text("another user can write to {s}", .{path}));
}

/// The path without symbolic links, made if it is missing. For root, every part of it is checked first.
fn makeFolder(cache: []const u8, path: []const u8) anyerror![]const u8 {
    const real = fs.cwd().realpathAlloc(allocator, path) catch |failure| made: {
        if (failure != error.FileNotFound or std.mem.eql(u8, path, ".")) return failure;
        const parent = try makeFolder(cache, fs.path.dirname(path) orelse ".");
        const new = try fs.path.resolve(allocator, &.{ parent, fs.path.basename(path) });
        posix.mkdir(new, if (isRoot()) 0o755 else 0o700) catch |other| if (other != error.PathAlreadyExists) return other;
        break :made new;
    };
    // From the top, so that nothing can be swapped once it has been checked.
    var parts = try fs.path.componentIterator(real);
    if (isRoot()) while (parts.next()) |part| try requirePrivate(cache, part.path, .above);
    return real;
}

/// The lock that keeps a runtime from being removed, or null if there is no such runtime.
fn hold(runtime: []const u8) !?fs.File {
    const path = text("{s}/" ++ LOCK, .{runtime});
    const lock = fs.cwd().openFile(path, .{ .lock = .shared }) catch |failure|
        return if (failure == error.FileNotFound) null else failure;
    // It may have been removed while this waited.
    if (posix.fstatat(posix.AT.FDCWD, path, 0)) |now| {
        if (now.ino == (try posix.fstat(lock.handle)).ino) return lock;
    } else |_| {}
    lock.close();
    return null;
}

/// The folder may hold other things, so only names of exactly this form are ever removed.
fn isRuntime(name: []const u8) bool {
    const end = PREFIX.len + @sizeOf(@FieldType(Trailer, "digest"));
    if (name.len < end or !std.mem.startsWith(u8, name, PREFIX)) return false;
    for (name[PREFIX.len..end]) |digit| if (!std.ascii.isHex(digit)) return false;
    return name.len == end or std.mem.eql(u8, name[end..], UNFINISHED);
}

fn removeUnlessInUse(cache: fs.Dir, name: []const u8) !void {
    if (std.mem.endsWith(u8, name, UNFINISHED)) return cache.deleteTree(name);
    const path = text("{s}/" ++ LOCK, .{name});
    if (cache.openFile(path, .{ .mode = .read_write, .lock = .exclusive, .lock_nonblocking = true })) |lock| {
        defer lock.close();
        try cache.deleteFile(path); // first, because a runtime without it does not count
    } else |failure| if (failure != error.FileNotFound) return failure;
    try cache.deleteTree(name);
}

fn extract(self: fs.File, size: u64, into: fs.Dir) !void {
    try self.seekTo(try self.getEndPos() - @sizeOf(Trailer) - size);
    var buffered = std.io.bufferedReaderSize(1 << 16, self.reader());
    var archive = std.compress.gzip.decompressor(buffered.reader());
    try std.tar.pipeToFileSystem(into, archive.reader(), .{});
    while (try archive.next()) |_| {} // the checksum comes last
}

/// A runtime gets its name only when it is whole and on the disk. The next start clears up after SIGKILL.
fn unpack(self: fs.File, size: u64, path: []const u8, runtime: []const u8) !fs.File {
    var cache = try fs.cwd().openDir(path, .{ .iterate = true });
    defer cache.close();
    const flags = posix.O{ .ACCMODE = .RDWR, .CREAT = true, .CLOEXEC = true };
    const turn = posix.openat(cache.fd, LOCK, flags, 0o600) catch |failure|
        return if (failure == error.Unexpected) error.ReadOnlyFileSystem else failure; // Zig's open lacks EROFS
    defer posix.close(turn);
    try posix.flock(turn, posix.LOCK.EX);
    if (try hold(runtime)) |lock| return lock;

    var entries = cache.iterate();
    while (try entries.next()) |entry| if (isRuntime(entry.name)) removeUnlessInUse(cache, entry.name) catch {};
    const unfinished = text("{s}" ++ UNFINISHED, .{runtime});
    try posix.mkdir(unfinished, 0o755);
    errdefer cache.deleteTree(unfinished) catch {};
    var folder = try cache.openDir(unfinished, .{});
    defer folder.close();
    extract(self, size, folder) catch |failure| return switch (failure) {
        error.NoSpaceLeft, error.DiskQuota, error.InputOutput, error.FileTooBig, error.AccessDenied => failure,
        else => error.Damaged,
    };
    (try folder.createFile(LOCK, .{ .mode = 0o600 })).close();
    try posix.syncfs(cache.fd);
    try posix.rename(unfinished, runtime);
    return try hold(runtime) orelse error.FileNotFound;
}

fn isNoexec(folder: []const u8) bool {
    const FLAGS = 10; // the place of f_flags in a 64-bit struct statfs
    var status: [15]usize = undefined;
    const result = linux.syscall2(.statfs, @intFromPtr(text("{s}", .{folder}).ptr), @intFromPtr(&status));
    return result == 0 and status[FLAGS] & linux.MS.NOEXEC != 0;
}

/// Only returns with an error.
fn run(self: fs.File, path: []const u8, chosen: []const u8) !void {
    var trailer: Trailer = undefined;
    const end = try self.getEndPos() - @sizeOf(Trailer);
    _ = try self.preadAll(std.mem.asBytes(&trailer), end);
    const size = std.fmt.parseInt(u64, &trailer.size, 10) catch return error.Damaged;
    const name = text(PREFIX ++ "{s}", .{&trailer.digest});
    if (!std.mem.eql(u8, &trailer.magic, "pktrace\n") or size > end or !isRuntime(name)) return error.Damaged;

    const umask = linux.syscall1(.umask, 0o022);
    const cache = try makeFolder(chosen, chosen);
    try requirePrivate(chosen, cache, .inside);
    if (isNoexec(cache)) refuse(chosen, "its file system is mounted noexec");
    const runtime = text("{s}/{s}", .{ cache, name });
    const lock = try hold(runtime) orelse try unpack(self, size, cache, runtime);
    try requirePrivate(chosen, runtime, .inside);
    _ = linux.syscall1(.umask, umask);

    const F_DUPFD = 0;
    const inherited = try posix.fcntl(lock.handle, F_DUPFD, 3);
    const python = text("{s}/bin/pktrace", .{runtime});
    var argv = std.ArrayList(?[*:0]const u8).init(allocator);
    try argv.appendSlice(&.{ python, "-ISB", text("-Xfile={s}", .{path}), text("-Xlock={d}", .{inherited}), "-c", START });
    for (std.os.argv) |argument| try argv.append(argument);
    const failure = posix.execveZ(python, try argv.toOwnedSliceSentinel(null), @ptrCast(std.os.environ.ptr));
    posix.access(python, posix.F_OK) catch fail("{s} has lost files. Remove it, and start pktrace again.", .{runtime});
    if (failure == error.FileNotFound)
        fail("This file needs the GNU C library, and this host has none. Use pktrace's container image.", .{});
    refuse(chosen, text("the system runs no program from there ({s})", .{@errorName(failure)}));
}

pub fn main() void {
    const path = fs.selfExePathAlloc(allocator) catch
        fail("/proc is not mounted, and pktrace reads it. Run `mount -t proc proc /proc`.", .{});
    const self = fs.openSelfExe(.{}) catch fail("This user may not read {s}. Run `chmod a+r` on it.", .{path});
    const cache = chosenCache();
    run(self, path, cache) catch |failure| {
        if (failure == error.Damaged) fail("{s} is damaged or cut short. Copy it again.", .{path});
        refuse(cache, inWords(failure));
    };
}
