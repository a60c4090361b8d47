"""A kernel's LLVM IR as PTX. Only OpenCL's built-ins and the way that arguments arrive are changed."""

import re

import llvmlite.binding as llvm

from dpprims.kernels.language.arguments import KERNEL_NAME, Arguments
from dpprims.runtime import workers

REGISTER = "call i32 @llvm.nvvm.read.ptx.sreg.{}()"
WARP = "%t = " + REGISTER.format("tid.x")
WIDEN = "\n%w = zext i32 %n to i64\nret i64 %w"
BODIES = {
    **{
        name: f"%n = {REGISTER.format(register)}{WIDEN}"
        for name, register in (("get_local_id", "tid.x"), ("get_local_size", "ntid.x"), ("get_group_id", "ctaid.x"))
    },
    "get_global_id": f"{WARP}\n%s = {REGISTER.format('ntid.x')}\n%g = {REGISTER.format('ctaid.x')}\n"
    f"%m = mul i32 %s, %g\n%n = add i32 %m, %t{WIDEN}",
    "get_global_size": f"%s = {REGISTER.format('ntid.x')}\n%g = {REGISTER.format('nctaid.x')}\n"
    f"%n = mul i32 %s, %g{WIDEN}",
    "get_sub_group_id": f"{WARP}\n%n = lshr i32 %t, 5\nret i32 %n",
    "get_sub_group_local_id": f"{WARP}\n%n = and i32 %t, 31\nret i32 %n",
    "get_num_sub_groups": f"%s = {REGISTER.format('ntid.x')}\n%n = lshr i32 %s, 5\nret i32 %n",
    "barrier": "call void @llvm.nvvm.barrier0()\nret void",
}
FOLDS = {"add": "fadd float {}, {}", "max": "call float @llvm.maxnum.f32(float {}, float {})"}
FOLDS["min"] = FOLDS["max"].replace("maxnum", "minnum")
INTRINSICS = ("fma", "fabs", "sqrt", "copysign", "floor", "ceil", "trunc", "rint")
DECLARATIONS = [
    *(f"declare i32 @llvm.nvvm.read.ptx.sreg.{name}.x()" for name in ("tid", "ntid", "ctaid", "nctaid")),
    "declare void @llvm.nvvm.barrier0()",
    "declare float @llvm.nvvm.shfl.sync.bfly.f32(i32, float, i32, i32)",
    *(f"declare float @llvm.{name}.f32(float, float)" for name in ("maxnum", "minnum")),
    "@local = external addrspace(3) global [0 x float], align 16",
]


def _definition(declared: re.Match[str]) -> str:
    result, symbol, types = declared["result"], declared["symbol"], declared["types"]
    name = symbol[2 + len(declared["length"]) :][: int(declared["length"])]
    arguments = ", ".join(f"{kind} %a{number}" for number, kind in enumerate(filter(None, types.split(", "))))
    declaration, body = "", BODIES.get(name)
    if name in INTRINSICS:
        suffix = re.sub(r"<(\d+) x float>", r"v\1float", result).replace("float", "f32")
        intrinsic = f"{result} @llvm.{name}.{suffix}"
        declaration, body = f"declare {intrinsic}({types})", f"%r = call {intrinsic}({arguments})\nret {result} %r"
    elif name.startswith("sub_group_reduce_"):
        steps = (
            f"%b{n} = call float @llvm.nvvm.shfl.sync.bfly.f32(i32 -1, float %a{n}, i32 {1 << n}, i32 31)\n"
            f"%a{n + 1} = {FOLDS[name[-3:]].format(f'%a{n}', f'%b{n}')}\n"
            for n in range(5)
        )
        body = "".join(steps) + "ret float %a5"
    elif body is None:
        raise NotImplementedError(f"there is no PTX for OpenCL's {name}")
    return f"{declaration}\ndefine internal {result} @{symbol}({arguments}) alwaysinline {{\n{body}\n}}"


def _with_table_by_value(text: str, count: int) -> str:
    """Every item reads the same integers. Intel's GPUs keep those in scalar registers, and NVIDIA's as parameters."""
    text = text.replace("(i64 addrspace(1)* %.1", f"([{count} x i64] %table", 1)
    places = {"%.1": "0"} | dict(re.findall(r"(%\S+) = getelementptr i64, i64 addrspace\(1\)\* %\.1, i64 (\d+)", text))

    def read(load: re.Match[str]) -> str:
        if load["pointer"] not in places:
            return load[0]
        return f"{load['name']} = extractvalue [{count} x i64] %table, {places[load['pointer']]}"

    text = re.sub(r"^.* = getelementptr i64, i64 addrspace\(1\)\* %\.1,.*$", "", text, flags=re.M)
    return re.sub(r"(?P<name>%\S+) = load i64, i64 addrspace\(1\)\* (?P<pointer>%[^\s,]+),.*", read, text)


def _widening(found: re.Match[str]) -> str:
    """Lane by lane. LLVM 14 folds a vector's conversion from half into its load, and then leaves the conversion out."""
    name, lanes, source = found["name"].strip('%"'), int(found["lanes"]), found["source"]
    lines, vector = [f'%"{name}.bits" = bitcast <{lanes} x half> {source} to <{lanes // 2} x i32>'], "undef"
    for lane in range(lanes):
        order = "{x, y}" if lane % 2 == 0 else "{y, x}"
        convert = f"{{.reg .b16 x, y; mov.b32 {order}, $1; cvt.f32.f16 $0, x;}}"
        result = found["name"] if lane == lanes - 1 else f'%"{name}.v{lane}"'
        lines += [
            f'%"{name}.p{lane}" = extractelement <{lanes // 2} x i32> %"{name}.bits", i32 {lane // 2}',
            f'%"{name}.f{lane}" = call float asm "{convert}", "=f,r"(i32 %"{name}.p{lane}")',
            f'{result} = insertelement <{lanes} x float> {vector}, float %"{name}.f{lane}", i32 {lane}',
        ]
        vector = result
    return "\n".join(lines)


def _retargeted(text: str, table: int) -> str:
    text = re.sub(r"^(target .*|!opencl.*)$", "", _with_table_by_value(text, table), flags=re.M)
    declaration = r"^declare spir_func (?P<result>.+?) @(?P<symbol>_Z(?P<length>\d+)\w+)\((?P<types>.*?)\).*$"
    text = (
        re.sub(declaration, _definition, text, flags=re.M)
        .replace("spir_func ", "")
        .replace("spir_kernel", "ptx_kernel")
    )
    text = re.sub(r" !reqd_work_group_size.* \{$", " {", text, flags=re.M)
    if local := re.search(r"^define ptx_kernel .*(, float addrspace\(3\)\* (%[\w.]+)).*\n.*:\n", text, re.M):
        start = f"  {local[2]} = bitcast [0 x float] addrspace(3)* @local to float addrspace(3)*\n"
        text = text.replace(local[0], local[0].replace(local[1], "") + start)

    # Local memory starts aligned here, which OpenCL does not promise, and the kernels use whole vectors of it.
    text = re.sub(
        r"(<(\d+) x float> addrspace\(3\)\* \S+, align )4", lambda found: f"{found[1]}{4 * int(found[2])}", text
    )
    text = re.sub(r"(?P<name>%\S+) = fpext <(?P<lanes>\d+) x half> (?P<source>\S+) to .*", _widening, text)
    return "\n".join([text, *DECLARATIONS])


def to_ptx(arguments: Arguments, items: int) -> str:
    """For work-groups of `items`."""
    text = workers.call("llvm_ir", arguments.key)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine("sm_80", "+ptx70", opt=3)
    module = llvm.parse_assembly(_retargeted(text, max(len(arguments.table), 1)))
    module.triple, module.data_layout = "nvptx64-nvidia-cuda", str(machine.target_data)
    module.verify()
    options, passes = llvm.PassManagerBuilder(), llvm.ModulePassManager()
    # PTX that LLVM 14 has unrolled faults, and the driver's compiler unrolls anyway.
    options.opt_level, options.inlining_threshold, options.disable_unroll_loops = 2, 200, True
    machine.add_analysis_passes(passes)
    options.populate(passes)
    passes.run(module)
    # Only a launch tells an OpenCL driver its group size, but this one's register allocator needs it now.
    bounds = f"\n.maxntid {items}, 1, 1\n.minnctapersm {min(max(384 // items, 1), 32)}\n{{"
    return re.sub(
        rf"(\.entry {KERNEL_NAME}\([^)]*\))\s*\{{", lambda entry: entry[1] + bounds, machine.emit_assembly(module)
    )
