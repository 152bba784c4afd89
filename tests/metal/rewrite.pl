# Turns a preprocessed Metal source into C++, and checks what the rewriting hides from the compilers: the
# attributes. Lines keep their numbers.
use strict;
use warnings;

my $source = do { local $/; <STDIN> };
my $parens = qr/(\((?:[^()]++|(?-1))*\))/;
my $braces = qr/(\{(?:[^{}]++|(?-1))*\})/;
my %built_in = map { $_ => 1 }
    qw(threadgroup_position_in_grid threads_per_threadgroup simdgroup_index_in_threadgroup thread_index_in_simdgroup);
my ($assertions, $runners, $table) = ('', '', '');

# Splits at the commas outside parentheses.
sub items {
    my ($text, @items) = @_;
    push @items, $1 =~ s/^\s+|\s+$//gr while $text =~ /((?:[^,()]++|$parens)+)/g;
    return @items;
}

sub threadgroup_variable {
    my ($type, $name, $lengths, $index) = @_;
    return "typedef $type ${name}_type$lengths; threadgroup ${name}_type &$name = "
        . "*(threadgroup ${name}_type *)stand_in::threadgroup_variable($index, sizeof(${name}_type));";
}

sub kernel {
    my ($attributes, $name, $parameters, $body) = @_;
    my ($max_threads, $struct, @arguments, @indices) = (1024);
    for (items($attributes)) {
        if (/^max_total_threads_per_threadgroup\s*(\(.*\))$/s) { $max_threads = $1 }
        elsif ($_ ne 'kernel') { die "$name: unknown attribute $_\n" }
    }
    for (items(substr($parameters, 1, -1) =~ s/^#.*//mgr)) {
        my ($type, $argument, $attribute) = /^(.*?)\s*\b(\w+)\s*\[\[\s*(.*?)\s*\]\]$/s
            or die "$name: argument without an attribute: $_\n";
        if (my ($index) = $attribute =~ /^buffer\s*\(\s*(\d+)\s*\)$/) {
            my ($pointee, $kind) = $type =~ /^(.*\b(?:device|constant)\b.*)([*&])$/s
                or die "$name: buffer $argument is not in the device or constant address space\n";
            if ($index == 0) {
                ($struct) = $type =~ /^constant\s+(\w+)\s*&$/ or die "$name: buffer 0 is not `constant Params &`\n";
            }
            push @indices, $index;
            push @arguments, ($kind eq '&' ? '*' : '') . "($pointee *)bindings[$index].data";
        } elsif ($built_in{$attribute}) {
            $assertions .= "static_assert(__is_same($type, uint), \"$name: built-in $argument is not uint\");\n";
            push @arguments, "built_ins.$attribute";
        } else {
            die "$name: unknown attribute $attribute\n";
        }
    }
    @indices = sort { $a <=> $b } @indices;
    @indices && "@indices" eq "@{[0 .. $#indices]}" or die "$name: buffer indices (@indices) have a gap or a repeat\n";
    $assertions .= "static_assert(${struct}::BUFFERS == $#indices, \"$name: BUFFERS is not the last buffer index\");\n";
    $runners .= "__attribute__((no_sanitize(\"thread\"))) static void run_$name(const Binding *bindings, "
        . "const BuiltIns &built_ins) { ::$name(@{[join ', ', @arguments]}); }\n";
    $table .= "{\"$name\", run_$name, @{[scalar @indices]}, sizeof(::$struct), $max_threads},\n";

    my $variables = 0;
    $body =~ s/\bthreadgroup\s+([\w: ]+?(?:<[^;]*?>)?)\s+(\w+)\s*((?:\[[^\];]*\])*)\s*;/threadgroup_variable($1, $2, $3, $variables++)/ge;
    # Inlined into its runner, the kernel would lose its address checks.
    return "__attribute__((noinline)) void $name" . ($parameters =~ s/\[\[.*?\]\]//gr) . " $body";
}

my $code = $source =~ s/^#.*|"(?:[^"\\\n]|\\.)*"//mgr;
die "Metal has no `$1`\n" if $code =~ /\b(double|long\s+long|(?:0x[\da-fA-F]+|\d+)[uU]?(?:ll|LL)[uU]?|goto|virtual|new)\b/;

$source =~ s{\[\[(?<attributes>[^\]]*\bkernel\b[^\]]*)\]\](?<before>\s*)void\s+(?<name>\w+)\s*
             (?<parameters>$parens)(?<after>\s*)(?<body>$braces)}{
    my %part = %+;
    $part{before} . kernel(@part{qw(attributes name parameters)}, $part{after} . $part{body})
}gex;
die "unknown attribute $1\n" if $source =~ /\[\[(.*?)\]\]/s;
die "no [[kernel]] function\n" if $table eq '';

$source =~ s/\bSTAND_IN_LIBRARY\b/#include <metal_stdlib>/g;
print $source, "#line 1 \"<kernel signatures>\"\n", $assertions,
    "#ifndef __clang__\nnamespace stand_in {\n${runners}const Kernel kernels[] = {\n$table\{}};\n}\n#endif\n";
